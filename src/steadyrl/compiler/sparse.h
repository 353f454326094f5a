/* After a ReLU, half of a product's left matrix or more is zero, and so is its gradient. Leaving those terms out
   changes no bit, unless the right matrix is not finite or a sum underflows to -0. Then the product is made in full.
   A tile is one row, so that it can skip its own zeros, by eight vectors or four. A panel has up to BITS rows. */
#if defined __AVX2__ && defined __FMA__ && !PAIRS
#define SPARSE 1
typedef unsigned long long u64;
enum { BITS = 64, BROAD = 8 * LANES, MINUS_ZERO = -0x7fffffff - 1 };
/* The percentages of nonzero terms below which it is faster, and how many more a matrix counts for if it is moved. */
enum { PAYS_IF_BROAD = 66, PAYS_IF_HALF = 50, TO_TRANSPOSE = 10, TO_COPY = 4 };

INLINE u64 nonzero_lanes(vector x) {
#if LANES == 16
    return __builtin_ia32_cmpps512_mask(x, (vector){0}, 4 /* not equal */, -1, 4 /* usual rounding */);
#else
    return __builtin_ia32_movmskps256((vector)(x != 0));
#endif
}

INLINE u64 nonzero_terms(const float *row) {
    u64 terms = 0;
    EACH(j, BITS / LANES) terms |= nonzero_lanes(AT(row + j * LANES)) << j * LANES;
    return terms;
}

/* Of a sample along a diagonal. The rows are contiguous, and at least a vector long. */
static int percent_nonzero(Matrix x, i64 rows, i64 columns) {
    enum { SAMPLES = 256 / LANES };
    int count = 0;
    for (i64 n = 0; n < SAMPLES; n++) {
        const float *sample = from(x, n * rows / SAMPLES, n * (columns - LANES) / (SAMPLES - 1)).data;
        count += __builtin_popcountll(nonzero_lanes(AT(sample)));
    }
    return 100 * count / (SAMPLES * LANES);
}

/* `count` is a multiple of four vectors. */
INLINE int is_finite(const float *values, i64 count) {
    vector zeros[4] = {0};
    for (i64 at = 0; at < count; at += 4 * LANES)
        EACH(j, 4) zeros[j] = multiply_add(zeros[j], (vector){0}, AT(values + at + j * LANES));
    return !nonzero_lanes(zeros[0] + zeros[1] + zeros[2] + zeros[3]);
}

INLINE void add_terms(int vectors, vector *sums, u64 terms, const float *factors, const float *panel) {
    for (; terms; terms &= terms - 1) {
        u64 k = __builtin_ctzll(terms);
        vector factor = in_every_lane(factors + k);
        const float *row = panel + k * vectors * LANES;
        __asm__("" : "+r"(row)); /* An address of two registers would cost each multiply-add a second slot. */
        EACH(j, vectors) __asm__("vfmadd231ps %2, %1, %0" : "+v"(sums[j]) : "v"(factor), "m"(AT(row + j * LANES)));
    }
}

INLINE int sparse_rows(int vectors, Matrix a, const float *panel, Matrix c, i64 m, i64 depth, int resume) {
    words least = {0}; /* As an integer, -0 is the least of all. */
    for (u64 next = nonzero_terms(a.data); m--; a.data += a.row, c.data += c.row) {
        u64 terms = next & -1ULL >> (BITS - depth);
        if (m) next = nonzero_terms(a.data + a.row);
        vector sums[BROAD / LANES];
        EACH(j, vectors) sums[j] = resume ? AT(c.data + j * LANES) : (vector){0};
        add_terms(vectors, sums, terms, a.data, panel);
        EACH(j, vectors) {
            AT(c.data + j * LANES) = sums[j];
            __asm__("vpminsd %1, %0, %0" : "+v"(least) : "v"(sums[j]));
        }
    }
    return !nonzero_lanes((vector)(least == MINUS_ZERO));
}

/* Returns whether C is what the full product gives, if the panel is finite. A's rows have room for BITS terms. */
APART int sparse_panel(Matrix a, const float *panel, Matrix c, i64 m, i64 width, i64 depth, int resume) {
    if (width == BROAD) return sparse_rows(8, a, panel, c, m, depth, resume);
    return sparse_rows(4, a, panel, c, m, depth, resume);
}
#endif
