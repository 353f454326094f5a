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
enum { TALL = 6, DEEP = 128, PANEL = WIDE * LANES };

#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define AT(pointer) (*(vector *)(pointer))

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int words __attribute__((vector_size(4 * LANES)));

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
