/* The transpose of convolve.c: (A B)[i, j] is added to images[rows[i] + columns[j]], where patches may overlap.
   The images, of `size` elements each, start at zero. A is dense, B's rows lie `pitch` apart, and each vector of
   columns lies together. An image is tiled by itself, and by one thread, so its bits depend on neither the threads nor
   the other images. */

INLINE void tile(int rows, int vectors, const Spreading *p, i64 row, i64 column) {
    const i64 pitch = p->pitch, depth = p->k;
    const float *a = p->a + row * depth, *b = p->b + column;
    vector sums[TALL][WIDE];
    EACH(i, rows) EACH(j, vectors) sums[i][j] = (vector){0};
    for (i64 k = 0; k < depth; k++, a++, b += pitch) {
        vector filters[WIDE];
        EACH(j, vectors) filters[j] = AT(b + j * LANES);
        EACH(i, rows) EACH(j, vectors) sums[i][j] = multiply_add(sums[i][j], in_every_lane(a + i * depth), filters[j]);
    }
    EACH(j, vectors) {
        float *place = p->images + p->columns[column + j * LANES];
        EACH(i, rows) AT(place + p->rows[row + i]) += sums[i][j];
    }
}

INLINE void tiles_down(int vectors, const Spreading *p, i64 row, i64 column) {
    i64 end = row + p->m;
    for (; row + TALL <= end; row += TALL) tile(TALL, vectors, p, row, column);
    if (row + 4 <= end) tile(4, vectors, p, row, column), row += 4;
    for (; row < end; row++) tile(1, vectors, p, row, column);
}

APART void spread(const Spreading *p, i64 image) {
    __builtin_memset(p->images + image * p->size, 0, p->size * sizeof(float));
    i64 j = 0;
    for (; j + PANEL <= p->n; j += PANEL) tiles_down(WIDE, p, image * p->m, j);
    for (; j < p->n; j += LANES) tiles_down(1, p, image * p->m, j);
}

int spreading(const Spreading *p) {
#pragma omp parallel for num_threads(p->threads) if (p->threads > 1 && p->count * p->m * p->n * p->k >= 1 << 19)
    for (i64 image = 0; image < p->count; image++) spread(p, image);
    return 0;
}
