/* C = A B, where A is the patches of images, read where they lie: A[i, k] is images[rows[i] + taps[k]].
   B and C are dense, and n is a multiple of LANES. Each element is one chain of multiply-adds in the order of k. */

/* A tile of fewer vectors is taller, to keep enough sums under way. */
enum { TALLER = 8, ROWS_IN_CACHE = 96 * TALL };

INLINE void tile(int rows, int vectors, const Convolution *p, i64 row, i64 column, i64 first, i64 depth) {
    const i64 n = p->n, *tap = p->taps + first, *end = tap + depth;
    const float *patches[TALLER], *b = p->b + first * n + column;
    float *c = p->c + row * n + column;
    vector sums[TALLER][WIDE];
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

INLINE void tile_of(i64 rows, int vectors, const Convolution *p, i64 row, i64 column, i64 first, i64 depth) {
    if (rows >= TALL) tile(vectors == WIDE ? TALL : TALLER, vectors, p, row, column, first, depth);
    else if (rows == 3) tile(3, vectors, p, row, column, first, depth);
    else tile(1, vectors, p, row, column, first, depth);
}

/* Out of line, or the loops around it would take the registers that its row pointers need. */
APART void any_tile(i64 rows, i64 vectors, const Convolution *p, i64 row, i64 column, i64 first, i64 depth) {
    if (vectors == WIDE) tile_of(rows, WIDE, p, row, column, first, depth);
    else if (vectors == 2) tile_of(rows, 2, p, row, column, first, depth);
    else tile_of(rows, 1, p, row, column, first, depth);
}

/* The `part`th of `parts` of the words from `start` to `end`. */
INLINE void fetch(const float *start, const float *end, i64 part, i64 parts) {
    i64 lines = (end - start) / LINE / parts + 1;
    for (i64 line = part * lines; line < (part + 1) * lines; line++) PREFETCH(start + line * LINE);
}

/* The taps of a weight's gradient run through the whole batch, in steps that the CPU does not foresee. */
INLINE void fetch_taps(const Convolution *p, i64 first, i64 depth, i64 part, i64 parts) {
    i64 pace = p->taps[p->k - 1] / p->k + 1;
    const float *images = p->images + p->rows[p->m - 1] + (first + depth) * pace, *b = p->b + first * p->n;
    fetch(images, images + depth * pace, part, parts);
    fetch(b, b + depth * p->n, part, parts);
}

APART void convolve(const Convolution *p, i64 start, i64 stop, i64 column, i64 vectors) {
    i64 tall = vectors == WIDE ? TALL : TALLER, deep = vectors == WIDE ? DEEP : 2 * DEEP;
    for (i64 first = 0; first < p->k; first += deep)
        for (i64 row = start, rows, part = 0; row < stop; row += rows, part++) {
            rows = stop - row >= tall ? tall : stop - row >= 3 ? 3 : 1;
            if (p->k > 32 * DEEP && rows == tall) fetch_taps(p, first + deep, deep, part, (stop - start) / tall);
            any_tile(rows, vectors, p, row, column, first, LEAST(deep, p->k - first));
        }
}

static void convolve_rows(const Convolution *p, i64 start, i64 stop) {
    for (; start < stop; start += ROWS_IN_CACHE)
        for (i64 column = 0, vectors; column < p->n; column += vectors * LANES) {
            vectors = p->n - column >= PANEL ? WIDE : LEAST(2, (p->n - column) / LANES);
            convolve(p, start, LEAST(start + ROWS_IN_CACHE, stop), column, vectors);
        }
}

int convolution(const Convolution *p) {
    if (p->threads == 1 || p->m * p->n * p->k < 1 << 19) return convolve_rows(p, 0, p->m), 0;
    i64 each = (p->m + p->threads * TALL - 1) / (p->threads * TALL) * TALL;
#pragma omp parallel for num_threads(p->threads)
    for (i64 share = 0; share < p->threads; share++) convolve_rows(p, share * each, LEAST((share + 1) * each, p->m));
    return 0;
}
