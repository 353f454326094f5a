/* What generated kernels are written with. It includes no header, as those take longer to compile than the kernels. */
typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;
typedef unsigned short u16; /* Only ever a bfloat16. */
typedef unsigned char u8;
typedef signed char i8;

#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#define OMP(...) PRAGMA(omp __VA_ARGS__)
#define UNROLL PRAGMA(GCC unroll 4)

/* Runs launches, each a function, a count and that many words of arguments, up to a zero or the first that fails. */
int replay(i64 *launch) {
    for (; launch[0]; launch += 2 + launch[1])
        if (((int (*)(void *))launch[0])(launch + 2)) return 1;
    return 0;
}

#ifdef _OPENMP
int omp_get_thread_num(void), omp_get_num_threads(void), sched_yield(void);
#else
#define omp_get_thread_num() 0
#define omp_get_num_threads() 1
#define sched_yield()
#endif
#if defined __x86_64__
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE()
#endif

/* Waits are short, so it spins. But the other thread may need this core. A count below zero means that it failed. */
INLINE int await(const i64 *count, i64 wanted) {
    i64 seen;
    for (int spins = 0; (u64)(seen = __atomic_load_n(count, __ATOMIC_ACQUIRE)) < (u64)wanted; spins++)
        if (spins < 500) PAUSE();
        else sched_yield();
    return seen < 0;
}

/* Runs tasks, each a thread's number, how many tasks it waits for each thread to get past, and a launch. Any fewer
   threads than were planned for can do it too. */
int task_graph(const i64 *arguments) {
    i64 threads = arguments[0], tasks = arguments[1];
    struct { i64 count, apart[15]; } passed[threads];
    for (i64 thread = 0; thread < threads; thread++) passed[thread].count = 0;
    int failed = 0;
    OMP(parallel num_threads(threads) reduction(|:failed))
    {
        int own = omp_get_thread_num(), team = omp_get_num_threads();
        const i64 *task = arguments + 2, *launch;
        for (i64 n = 0; n < tasks && !failed; n++, task = launch + 2 + launch[1]) {
            launch = task + 1 + threads;
            if ((int)task[0] % team != own) continue;
            for (int other = 0; other < threads; other++)
                if (task[1 + other] && other % team != own)
                    failed |= await(&passed[other % team].count, task[1 + other]);
            failed = failed || ((int (*)(const void *))launch[0])(launch + 2);
            __atomic_store_n(&passed[own].count, failed ? -1 : n + 1, __ATOMIC_RELEASE);
        }
    }
    return failed;
}

/* Replays launches once for each part, which the threads take in turn. The words of the first part come first, then
   how much each grows from part to part, then from thread to thread. */
int band(const i64 *arguments) {
    i64 threads = arguments[0], parts = arguments[1], length = arguments[2], next = threads;
    const i64 *first = arguments + 3, *per_part = first + length, *per_thread = per_part + length;
    int failed = 0;
    OMP(parallel for num_threads(threads) if(threads > 1) reduction(|:failed))
    for (i64 thread = 0; thread < threads; thread++)
        for (i64 part = thread; part < parts; part = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) {
            i64 words[length];
            for (i64 n = 0; n < length; n++) words[n] = first[n] + part * per_part[n] + thread * per_thread[n];
            failed |= replay(words);
        }
    return failed;
}

/* For each run, `rows` rows of `size` bytes. They lie one after another in `kept`, or at the run's `places` there. */
typedef struct {
    char *own, *kept;
    const i64 *places;
    i64 rows, size, kept_rows;
} Copy;

INLINE void gather(const Copy *copy, i64 run, i64 size) {
    const i64 *places = copy->places + run * copy->rows, rows = copy->rows, last = copy->kept_rows - 1;
    char *own = copy->own, *kept = copy->kept;
    for (i64 row = 0; row < rows; row++) {
        i64 place = places[row] < 0 ? 0 : places[row] > last ? last : places[row];
        __builtin_memcpy(own + row * size, kept + place * size, size);
    }
}

/* Replays launches for each run, between copying its inputs in and its outputs out. An output without rows is carried
   to an input. Gives the run after the last that was done, or -1 if it failed. */
i64 repeat(i64 *launches, i64 run, i64 stop, const Copy *copies, i64 inputs, i64 count, const u8 *done) {
    for (i64 first = run; run < stop && !(run > first && done && *done); run++) {
        for (const Copy *it = copies; it < copies + inputs; it++)
            if (!it->places) __builtin_memcpy(it->own, it->kept + run * it->size, it->size);
            else if (it->size == 4) gather(it, run, 4); /* A known size is no call. */
            else if (it->size == 8) gather(it, run, 8);
            else gather(it, run, it->size);
        if (replay(launches)) return -1;
        for (const Copy *it = copies + inputs; it < copies + count; it++)
            __builtin_memcpy(it->kept + (run - first) * it->rows * it->size, it->own, it->size);
    }
    return run;
}

INLINE u32 bits_of(float x) { return (union { float f; u32 u; }){.f = x}.u; }
INLINE float float_of(u32 x) { return (union { float f; u32 u; }){.u = x}.f; }

INLINE float round_bfloat16(float x) {
    u32 nearest_even = bits_of(x) + 0x7fff + (bits_of(x) >> 16 & 1);
    return float_of(x != x ? 0x7fc00000 : nearest_even & 0xffff0000);
}
INLINE u16 to_bfloat16(float rounded) { return bits_of(rounded) >> 16; }
INLINE int pair(float low, float high) { return bits_of(low) >> 16 | bits_of(high); }

#if defined __FMA__ || defined __ARM_FEATURE_FMA
#define FMA __builtin_fmaf
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif
#define INF __builtin_inff()
#define LN2_HIGH 0.693359375f /* So few bits that its product with an exponent is exact. */
#define LN2_LOW -2.12194440e-4f

/* Splits x into n ln 2 + r and gives exp(r) - 1, by Taylor's series. */
INLINE float exp_remainder(float x, int *n) {
    float shifted = FMA(x, 1.44269504f, 0x1.8p23f), whole = shifted - 0x1.8p23f; /* The sum has no fraction bits. */
    float r = FMA(whole, -LN2_LOW, FMA(whole, -LN2_HIGH, x));
    float series = FMA(FMA(FMA(FMA(FMA(r, 1.f / 5040, 1.f / 720), r, 1.f / 120), r, 1.f / 24), r, 1.f / 6), r, .5f);
    *n = bits_of(shifted) - bits_of(0x1.8p23f);
    return FMA(series, r * r, r);
}
INLINE float two_to(int n) { return float_of((u32)(n + 127) << 23); }

/* A choice made on the bits, which compilers cannot turn into branches that would stop a loop from vectorising. */
INLINE float choose(int condition, float yes, float no) {
    return float_of((bits_of(yes) & -condition) | (bits_of(no) & ~-condition));
}

INLINE float exp_float(float x) {
    int n;
    float rest = exp_remainder(choose(x > 89, 89, choose(x < -105, -105, x)), &n);
    return (rest + 1) * two_to(n >> 1) * two_to(n - (n >> 1)); /* In two steps, to overflow and underflow rightly. */
}

INLINE float expm1_moderate(float x) {
    int n;
    float rest = exp_remainder(x, &n);
    return FMA(rest, two_to(n), two_to(n) - 1);
}
INLINE float expm1_float(float x) { return choose(__builtin_fabsf(x) < 20, expm1_moderate(x), exp_float(x) - 1); }
INLINE float expm1_negative(float x) { return expm1_moderate(x < -20 ? -20 : x); } /* The same bits, in half the time. */

INLINE float tanh_float(float x) {
    float size = __builtin_fabsf(x), grown = expm1_moderate(2 * (10 < size ? 10 : size));
    return __builtin_copysignf(grown / (grown + 2), x);
}

/* With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1)). */
INLINE float log_float(float x) {
    int is_tiny = x < 0x1p-126f;
    u32 bits = bits_of(choose(is_tiny, x * 0x1p23f, x));
    int n = (int)(bits - bits_of(0.70710678f)) >> 23;
    float f = float_of(bits - ((u32)n << 23)) - 1, s = f / (f + 2), z = s * s, whole = n - (23 & -is_tiny);
    float series = z * FMA(FMA(FMA(z, 2.f / 9, 2.f / 7), z, 2.f / 5), z, 2.f / 3);
    float result = FMA(whole, LN2_HIGH, FMA(whole, LN2_LOW, FMA(s, series - f, f)));
    return choose((x > 0) & (x < INF), result, choose(x == 0, -INF, choose(x < 0, __builtin_nanf(""), x)));
}

INLINE float log1p_float(float x) {
    float sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return log_float(sum) + choose((sum > 0) & (sum < INF), lost, 0);
}

#define BY_TYPE(x, single, name) _Generic(x, float: single(x), default: __builtin_##name(x))
#define EXP(x) BY_TYPE(x, exp_float, exp)
#define EXPM1(x) BY_TYPE(x, expm1_float, expm1)
#define EXPM1_NEGATIVE(x) BY_TYPE(x, expm1_negative, expm1)
#define LOG(x) BY_TYPE(x, log_float, log)
#define LOG1P(x) BY_TYPE(x, log1p_float, log1p)
#define TANH(x) BY_TYPE(x, tanh_float, tanh)
#define BUILTIN(name, x, ...) \
    _Generic(x, float: __builtin_##name##f(x, ##__VA_ARGS__), default: __builtin_##name(x, ##__VA_ARGS__))
#define SQRT(x) BUILTIN(sqrt, x)
#define FLOOR(x) BUILTIN(floor, x)
#define CEIL(x) BUILTIN(ceil, x)
#define RINT(x) BUILTIN(rint, x)
#define POW(x, y) BUILTIN(pow, x, y)
#define ABS(x) _Generic(x, float: __builtin_fabsf(x), double: __builtin_fabs(x), default: (x) < 0 ? -(x) : (x))
#define SIGMOID(x) (1 / (1 + EXP(-(x))))
#define HUBER(size, delta) (size < delta ? size * size / 2 : delta * (size - delta / 2))

/* A NaN on either side is the result, as in PyTorch. */
#define MAX(a, b) ((((a) > (b)) | ((a) != (a))) ? (a) : (b))
#define MIN(a, b) ((((a) < (b)) | ((a) != (a))) ? (a) : (b))
#define SUM(a, b) ((a) + (b))
#define ALL(a, b) ((a) & (b))
#define ANY(a, b) ((a) | (b))

#define VALUE(element) _Generic(element, u16: float_of((u32)(element) << 16), default: element)
#define CHECKED(index, size) (failed |= (u64)(index) >= size, (u64)(index) < size ? (i64)(index) : 0)

