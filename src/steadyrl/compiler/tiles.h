/* What matrix products and convolutions share. With PAIRS, each word that they multiply is two bfloat16. */
typedef long long i64;

#if defined __AVX512F__
#define LANES 16
#elif defined __AVX__
#define LANES 8
#else
#define LANES 4
#endif

/* A tile of C, TALL rows by WIDE vectors, stays in registers, and a panel of B, DEEP rows by WIDE vectors, in L1. */
#if defined __AVX512F__ || defined __aarch64__
#define WIDE 4
#else
#define WIDE 2
#endif
enum { TALL = 6, DEEP = 128, PANEL = WIDE * LANES, LINE = 16 /* words in a cache line */ };

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define AT(pointer) (*(vector *)(pointer))
#define PREFETCH(pointer) __builtin_prefetch(pointer, 0, 2) /* Into L2. Any address is harmless. */

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int words __attribute__((vector_size(4 * LANES)));

/* Lanes that interleave two vectors from lane n on: as wholes, or within each four, which is cheaper. */
#define ZIP_TWO(n) n, n + LANES, n + 1, n + 1 + LANES
#if LANES == 16
#define ZIP(n) ZIP_TWO(n), ZIP_TWO(n + 2), ZIP_TWO(n + 4), ZIP_TWO(n + 6)
#define ZIP_QUARTERS(n) ZIP_TWO(n), ZIP_TWO(n + 4), ZIP_TWO(n + 8), ZIP_TWO(n + 12)
#elif LANES == 8
#define ZIP(n) ZIP_TWO(n), ZIP_TWO(n + 2)
#define ZIP_QUARTERS(n) ZIP_TWO(n), ZIP_TWO(n + 4)
#else
#define ZIP ZIP_TWO
#define ZIP_QUARTERS ZIP_TWO
#endif

#ifdef __clang__
#define SHUFFLE __builtin_shufflevector
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (words){__VA_ARGS__})
#endif

/* The arguments of each kind of product, which the file of that kind explains. */
typedef struct { float *data; i64 batch, row, column; } Matrix;
typedef struct { Matrix a, b, c; i64 batches, m, n, k, threads; } Product;
typedef struct { float *images, *b, *c; const i64 *rows, *taps; i64 m, n, k, threads; } Convolution;
typedef struct {
    float *a, *b, *images;
    const i64 *rows, *columns;
    i64 count, size, m, n, k, pitch, threads;
} Spreading;

INLINE vector in_every_lane(const float *word) {
    return PAIRS ? (vector)((words){0} + *(const int *)word) : *word - (vector){0};
}

INLINE vector multiply_add(vector sum, vector a, vector b) {
#if !PAIRS && defined __FMA__ /* Tuned for AMD's Zen, GCC would fuse in some tiles and not in others. */
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif !PAIRS
    return sum + a * b;
#elif defined __AVX512BF16__
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else /* What that instruction does, so that pairs can be tested on any CPU. */
    sum += (vector)((words)a & -65536) * (vector)((words)b & -65536);
    return sum + (vector)((words)a << 16) * (vector)((words)b << 16);
#endif
}
