/* Copies parts of matrices into the layout that a product's inner loop reads. */
INLINE Matrix from(Matrix x, i64 row, i64 column) { return x.data += row * x.row + column * x.column, x; }
INLINE Matrix transposed(Matrix x) { return (Matrix){x.data, x.batch, x.column, x.row}; }

APART void copy(Matrix to, Matrix source, i64 rows, i64 columns) {
    if (columns < rows && (columns < LANES || to.column != 1 || source.column != 1))
        return copy(transposed(to), transposed(source), columns, rows);
    for (i64 i = 0; i < rows; i++)
        if (to.column == 1 && source.column == 1 && columns >= LANES)
            for (i64 next = 0; next < columns; next += LANES) {
                i64 j = LEAST(next, columns - LANES);
                AT(to.data + i * to.row + j) = AT(source.data + i * source.row + j);
            }
        else
            _Pragma("GCC unroll 4") for (i64 j = 0; j < columns; j++) *from(to, i, j).data = *from(source, i, j).data;
}

/* Four floats from each of LANES / 4 places. Inserting them from memory leaves the unit that shuffles free. */
INLINE vector quarters(const float *data, i64 step) {
    typedef float quarter __attribute__((vector_size(16), aligned(4)));
#define QUARTER(n) (*(const quarter *)(data + (n) * step))
    __asm__("" : "+r"(data)); /* Or each place gets a register of its own, and they run out. */
#if LANES == 4
    return QUARTER(0);
#else
    vector joined;
    __asm__("vmovups %1, %x0" : "=x"(joined) : "m"(QUARTER(0)));
#if LANES == 8
    __asm__("vinsertf128 $1, %1, %0, %0" : "+x"(joined) : "m"(QUARTER(1)));
#else
    __asm__("vinsertf32x4 $1, %1, %0, %0; vinsertf32x4 $2, %2, %0, %0; vinsertf32x4 $3, %3, %0, %0"
            : "+v"(joined) : "m"(QUARTER(1)), "m"(QUARTER(2)), "m"(QUARTER(3)));
#endif
    return joined;
#endif
}

/* Transposes LANES contiguous columns into one vector of each row of a panel, four rows at a time. */
INLINE void pack_columns(Matrix panel, Matrix b, i64 depth) {
    for (i64 next = 0; next < depth; next += 4) {
        i64 k = LEAST(next, depth - 4);
        vector block[4], zipped[4];
        EACH(i, 4) block[i] = quarters(b.data + k + i * b.column, 4 * b.column);
        EACH(round, 2) {
            EACH(i, 2) {
                zipped[2 * i] = SHUFFLE(block[i], block[i + 2], ZIP_QUARTERS(0));
                zipped[2 * i + 1] = SHUFFLE(block[i], block[i + 2], ZIP_QUARTERS(2));
            }
            EACH(i, 4) block[i] = zipped[i];
        }
        EACH(i, 4) AT(panel.data + (k + i) * panel.row) = block[i];
    }
}

/* Copies part of B into a panel with contiguous rows. Lanes past `width` are computed and thrown away. */
APART void pack(Matrix panel, Matrix b, i64 depth, i64 width) {
    if (b.column == 1 && width % PANEL == 0) {
        for (i64 k = 0; k < depth; k++)
            for (i64 j = 0; j < width; j += PANEL)
                EACH(v, WIDE) AT(panel.data + k * panel.row + j + v * LANES) = AT(b.data + k * b.row + j + v * LANES);
        return;
    }
    if (width % LANES)
        for (i64 k = 0; k < depth; k++) AT(from(panel, k, width / LANES * LANES).data) = (vector){0};
    if (b.row != 1 || depth < 4 || width < LANES) return copy(panel, b, depth, width);
    for (i64 next = 0; next < width; next += LANES) {
        i64 j = LEAST(next, width - LANES);
        pack_columns(from(panel, 0, j), from(b, 0, j), depth);
    }
}
