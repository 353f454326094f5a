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

#if SPARSE
/* Whether no pixel gets two terms from one PANEL of columns, so that `spread` adds its terms in their order. */
static int adds_by_columns(const Spreading *p) {
    i64 widest = 0;
    for (i64 j = 0; j < p->n; j += PANEL)
        if (p->columns[j + PANEL - 1] - p->columns[j] > widest) widest = p->columns[j + PANEL - 1] - p->columns[j];
    for (i64 row = 1; row < p->m; row++)
        if (p->rows[row] - p->rows[row - 1] <= widest) return 0;
    return 1;
}

/* Backwards, as a later row reaches a pixel by an earlier column. No pixel is ever -0, so a sum may be. */
INLINE void spread_rows(int vectors, const Spreading *p, const float *panel, i64 column, i64 first, i64 count) {
    const i64 *rows = p->rows, *columns = p->columns + column;
    const float *a = p->a;
    float *images = p->images;
    i64 row = first + count - 1;
    for (u64 next = nonzero_terms(a + row * BITS); row >= first; row--) {
        u64 terms = next;
        if (row > first) next = nonzero_terms(a + (row - 1) * BITS);
        vector sums[BROAD / LANES];
        EACH(j, vectors) sums[j] = (vector){0};
        add_terms(vectors, sums, terms, a + row * BITS, panel);
        EACH(j, vectors) AT(images + rows[row] + columns[j * LANES]) += sums[j];
    }
}

/* Returns whether it has made these images, which it does where that is faster. */
APART int spread_sparse(const Spreading *p, i64 image, i64 images) {
    float panel[BITS * BROAD] __attribute__((aligned(64)));
    i64 first = image * p->m, count = images * p->m;
    if (p->k != BITS || p->n % (BROAD / 2) || count < 32 || !adds_by_columns(p)) return 0;
    if (percent_nonzero((Matrix){p->a + first * BITS, 0, BITS, 1}, count, BITS) > PAYS_IF_BROAD) return 0;
    __builtin_memset(p->images + image * p->size, 0, images * p->size * sizeof(float));
    for (i64 j = 0; j < p->n; j += BROAD) {
        i64 width = LEAST(BROAD, p->n - j);
        pack((Matrix){panel, 0, width, 1}, (Matrix){p->b + j, 0, p->pitch, 1}, BITS, width);
        if (!is_finite(panel, BITS * width)) return 0;
        if (width == BROAD) spread_rows(8, p, panel, j, first, count);
        else spread_rows(4, p, panel, j, first, count);
    }
    return 1;
}
#else
#define spread_sparse(...) 0
#endif

int spreading(const Spreading *p) {
    enum { TOGETHER = 4 }; /* Images, which stay in L2 from panel to panel. */
#pragma omp parallel for num_threads(p->threads) if (p->threads > 1 && p->count * p->m * p->n * p->k >= 1 << 19)
    for (i64 first = 0; first < p->count; first += TOGETHER) {
        i64 images = LEAST(TOGETHER, p->count - first);
        if (!spread_sparse(p, first, images))
            for (i64 image = first; image < first + images; image++) spread(p, image);
    }
    return 0;
}
