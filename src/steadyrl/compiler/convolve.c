/* C = A B, where A is the patches of images, read where they lie: A[i, k] is images[rows[i] + taps[k]].
   B and C are dense, and n is a multiple of LANES. Each element is one chain of multiply-adds in the order of k. */
typedef struct { const float *images, *b; float *c; const i64 *rows, *taps; i64 m, n, k, threads; } Convolution;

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
        EACH(i, rows) EACH(j, vectors) sums[i][j] = multiply_add(sums[i][j], patches[i] + *tap, filters[j]);
    }
    EACH(i, rows) EACH(j, vectors) AT(c + i * n + j * LANES) = sums[i][j];
}

INLINE void tiles_across(int rows, const Convolution *p, i64 row, i64 first, i64 depth) {
    i64 j = 0;
    for (; j + PANEL <= p->n; j += PANEL) tile(rows, WIDE, p, row, j, first, depth);
    if (WIDE > 2 && j + 2 * LANES <= p->n) tile(rows, 2, p, row, j, first, depth), j += 2 * LANES;
    if (j < p->n) tile(rows, 1, p, row, j, first, depth);
}

static __attribute__((noinline)) void convolve(const Convolution *p, i64 start, i64 stop) {
    for (; start < stop; start += ROWS_IN_CACHE)
        for (i64 first = 0; first < p->k; first += DEEP) {
            i64 row = start, end = LEAST(start + ROWS_IN_CACHE, stop), depth = LEAST(DEEP, p->k - first);
            for (; row + TALL <= end; row += TALL) tiles_across(TALL, p, row, first, depth);
            if (row + 4 <= end) tiles_across(4, p, row, first, depth), row += 4;
            for (; row < end; row++) tiles_across(1, p, row, first, depth);
        }
}

int run(const Convolution *p) {
    if (p->threads == 1 || p->m * p->n * p->k < 1 << 19) return convolve(p, 0, p->m), 0;
    i64 each = (p->m + p->threads * TALL - 1) / (p->threads * TALL) * TALL;
#pragma omp parallel for num_threads(p->threads)
    for (i64 share = 0; share < p->threads; share++) convolve(p, share * each, LEAST((share + 1) * each, p->m));
    return 0;
}
