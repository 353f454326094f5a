/* C = A B, where A is the patches of images, read where they lie: A[i, k] is images[rows[i] + taps[k]].
   B and C are dense, and n is a multiple of LANES. Each element is one chain of multiply-adds in the order of k. */

/* A tile of fewer vectors is taller, to keep enough sums under way. */
enum { TALLER = 8, ROWS_IN_CACHE = 96 * TALL, LONG_SUM = 1536, MOST_PACE = 256 /* words a tap */ };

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
    if (pace > MOST_PACE) return;
    const float *images = p->images + p->rows[p->m - 1] + (first + depth) * pace, *b = p->b + first * p->n;
    fetch(images, images + depth * pace, part, parts);
    fetch(b, b + depth * p->n, part, parts);
}

APART void convolve(const Convolution *p, i64 start, i64 stop, i64 column, i64 vectors) {
    i64 tall = vectors == WIDE ? TALL : TALLER, deep = vectors == WIDE ? DEEP : 2 * DEEP;
    for (i64 first = 0; first < p->k; first += deep)
        for (i64 row = start, rows, part = 0; row < stop; row += rows, part++) {
            rows = stop - row >= tall ? tall : stop - row >= 3 ? 3 : 1;
            if (p->k >= LONG_SUM && rows == tall) fetch_taps(p, first + deep, deep, part, (stop - start) / tall);
            any_tile(rows, vectors, p, row, column, first, LEAST(deep, p->k - first));
        }
}

#if SPARSE
enum { RUN = 8, MOST_ROWS = 640, MOST_COLUMNS = 64 };
typedef float run __attribute__((vector_size(4 * RUN), aligned(4)));

INLINE int has_runs(const i64 *offsets, i64 count, i64 length) {
    for (i64 n = 0; n < count; n++)
        if (n % length && offsets[n] != offsets[n - 1] + 1) return 0;
    return count % length == 0;
}

/* Returns whether it has made these rows from patches that have zeros. BITS rows of B are a panel as they lie. */
static int sparse_patches(const Convolution *p, i64 start, i64 stop) {
    enum { ROWS = 48 };
    float patches[ROWS * BITS] __attribute__((aligned(64)));
    i64 m = stop - start, n = p->n;
    if ((n != BROAD && n != BROAD / 2) || m < 32 || !has_runs(p->taps, p->k, BITS)) return 0;
    int percent = 0;
    for (i64 sample = 0; sample < 4; sample++) {
        float *patch = p->images + p->rows[start + sample * m / 4] + p->taps[sample * (p->k / BITS) / 4 * BITS];
        percent += 25 * __builtin_popcountll(nonzero_terms(patch)) / BITS;
    }
    if (percent + TO_COPY > (n == BROAD ? PAYS_IF_BROAD : PAYS_IF_HALF)) return 0;
    for (i64 first = 0; first < p->k; first += BITS) {
        if (!is_finite(p->b + first * n, BITS * n)) return 0;
        for (i64 row = start; row < stop; row += ROWS) {
            i64 rows = LEAST(ROWS, stop - row);
            for (i64 i = 0; i < rows; i++) {
                const float *patch = p->images + p->rows[row + i] + p->taps[first];
                EACH(j, BITS / LANES) AT(patches + i * BITS + j * LANES) = AT(patch + j * LANES);
            }
            Matrix a = {patches, 0, BITS, 1}, c = {p->c + row * n, 0, n, 1};
            if (!sparse_panel(a, p->b + first * n, c, rows, n, BITS, first > 0)) return 0;
        }
    }
    return 1;
}

/* In a weight's gradient it is B that has the zeros. So this makes the transpose of C, with patches for panels. */
static int sparse_block(const Convolution *p, i64 row, i64 rows, i64 column, i64 columns) {
    float left[MOST_COLUMNS * BITS] __attribute__((aligned(64))), panel[BITS * BROAD] __attribute__((aligned(64)));
    float turned[MOST_COLUMNS * (MOST_ROWS + LINE)] __attribute__((aligned(64)));
    Matrix factors = {left, 0, BITS, 1}, sums = {turned, 0, rows + LINE, 1};
    for (i64 first = 0; first < p->k; first += BITS) {
        i64 depth = LEAST(BITS, p->k - first);
        pack(factors, (Matrix){p->b + first * p->n + column, 0, 1, p->n}, columns, depth);
        for (i64 i = 0; i < rows; i += BROAD) {
            i64 width = LEAST(BROAD, rows - i);
            const i64 *offsets = p->rows + row + i;
            for (i64 k = 0; k < depth; k++) {
                const float *patch = p->images + p->taps[first + k];
                for (i64 j = 0; j < width; j += BROAD / 2)
                    EACH(v, BROAD / 2 / RUN)
                        *(run *)(panel + k * width + j + v * RUN) = *(run *)(patch + offsets[j + v * RUN]);
            }
            fetch_taps(p, first + BITS, BITS, i / BROAD, (rows - 1) / BROAD + 1);
            if (!is_finite(panel, depth * width)) return 0;
            if (!sparse_panel(factors, panel, from(sums, 0, i), columns, width, depth, first > 0)) return 0;
        }
    }
    pack((Matrix){p->c + row * p->n + column, 0, p->n, 1}, transposed(sums), rows, columns);
    return 1;
}

/* Returns whether it has made these rows, which it does where that is faster. */
static int sparse_gradient(const Convolution *p, i64 start, i64 stop) {
    if (p->k < LONG_SUM || (stop - start) % (BROAD / 2) || stop - start < BROAD || p->n < 32) return 0;
    if (!has_runs(p->rows + start, stop - start, RUN)) return 0;
    if (percent_nonzero((Matrix){p->b, 0, p->n, 1}, p->k, p->n) + TO_TRANSPOSE > PAYS_IF_BROAD) return 0;
    for (i64 row = start; row < stop; row += MOST_ROWS)
        for (i64 column = 0; column < p->n; column += MOST_COLUMNS)
            if (!sparse_block(p, row, LEAST(MOST_ROWS, stop - row), column, LEAST(MOST_COLUMNS, p->n - column)))
                return 0;
    return 1;
}
#else
#define sparse_gradient(...) 0
#define sparse_patches(...) 0
#endif

static void convolve_rows(const Convolution *p, i64 start, i64 stop) {
    if (sparse_gradient(p, start, stop)) return;
    for (; start < stop; start += ROWS_IN_CACHE) {
        if (sparse_patches(p, start, LEAST(start + ROWS_IN_CACHE, stop))) continue;
        for (i64 column = 0, vectors; column < p->n; column += vectors * LANES) {
            vectors = p->n - column >= PANEL ? WIDE : LEAST(2, (p->n - column) / LANES);
            convolve(p, start, LEAST(start + ROWS_IN_CACHE, stop), column, vectors);
        }
    }
}

int convolution(const Convolution *p) {
    if (p->threads == 1 || p->m * p->n * p->k < 1 << 19) return convolve_rows(p, 0, p->m), 0;
    /* Shares are whole sparse panels, where there are enough of those. */
    i64 unit = p->m % (4 * LANES) || p->m < 8 * LANES * p->threads ? TALL : 4 * LANES;
    i64 each = (p->m + p->threads * unit - 1) / (p->threads * unit) * unit;
#pragma omp parallel for num_threads(p->threads)
    for (i64 start = 0; start < p->m; start += each) convolve_rows(p, start, LEAST(start + each, p->m));
    return 0;
}
