/* C = A B, where A is the patches of images, read where they lie: A[i, k] is images[rows[i] + taps[k]].
   B and C are dense, and n is a multiple of LANES. Each element is one chain of multiply-adds in the order of k. */

enum { ROWS_IN_CACHE = 96 * TALL };

INLINE void tile(int rows, int vectors, const Convolution *p, i64 row, i64 column, i64 first, i64 depth) {
    const i64 n = p->n, *tap = p->taps + first, *end = tap + depth;
    const float *patches[TALL], *b = p->b + first * n + column;
    float *c = p->c + row * n + column;
    vector sums[TALL][WIDE];
    EACH(i, rows) patches[i] = p->images + p->rows[row + i];
    EACH(i, rows) EACH(j, vectors) sums[i][j] = first ? AT(c + i * n + j * LANES) : (vector){0};
    for (; tap < end; tap++, b += n) {
        vector filters[WIDE];
        EACH(j, vectors) filters[j] = AT(b + j * LANES);
        EACH(i, rows) EACH(j, vectors)
            sums[i][j] = multiply_add(sums[i][j], in_every_lane(patches[i] + *tap), filters[j]);
    }
    EACH(i, rows) EACH(j, vectors) AT(c + i * n + j * LANES) = sums[i][j];
}

INLINE void tile_of(int rows, i64 vectors, const Convolution *p, i64 row, i64 column, i64 first, i64 depth) {
    if (vectors == WIDE) tile(rows, WIDE, p, row, column, first, depth);
    else if (vectors == 2) tile(rows, 2, p, row, column, first, depth);
    else tile(rows, 1, p, row, column, first, depth);
}

/* Out of line, or the loops around it would take the registers that its row pointers need. */
APART void any_tile(i64 rows, i64 vectors, const Convolution *p, i64 row, i64 column, i64 first, i64 depth) {
    if (rows == TALL) tile_of(TALL, vectors, p, row, column, first, depth);
    else if (rows == 3) tile_of(3, vectors, p, row, column, first, depth);
    else tile_of(1, vectors, p, row, column, first, depth);
}

APART void convolve(const Convolution *p, i64 start, i64 stop) {
    for (; start < stop; start += ROWS_IN_CACHE)
        for (i64 first = 0; first < p->k; first += DEEP) {
            i64 end = LEAST(start + ROWS_IN_CACHE, stop), depth = LEAST(DEEP, p->k - first);
            for (i64 row = start, rows; row < end; row += rows) {
                rows = end - row >= TALL ? TALL : end - row >= 3 ? 3 : 1;
                for (i64 column = 0, vectors; column < p->n; column += vectors * LANES) {
                    vectors = p->n - column >= PANEL ? WIDE : LEAST(2, (p->n - column) / LANES);
                    any_tile(rows, vectors, p, row, column, first, depth);
                }
            }
        }
}

int convolution(const Convolution *p) {
    if (p->threads == 1 || p->m * p->n * p->k < 1 << 19) return convolve(p, 0, p->m), 0;
    i64 each = (p->m + p->threads * TALL - 1) / (p->threads * TALL) * TALL;
#pragma omp parallel for num_threads(p->threads)
    for (i64 share = 0; share < p->threads; share++) convolve(p, share * each, LEAST((share + 1) * each, p->m));
    return 0;
}
