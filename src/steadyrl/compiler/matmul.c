/* C = A B, for any strides. Each element is one chain of multiply-adds in the order of k or, in a narrow product, one
   for each lane. So its bits do not depend on the tiling, the orientation, the threads or the other rows. */

enum { FITS_L2 = 1 << 17 }; /* In words, beside what else is in use. */

INLINE void tile(int rows, int vectors, Matrix a, Matrix b, Matrix c, i64 depth, int resume) {
    vector sums[TALL][WIDE];
    EACH(i, rows) EACH(j, vectors) sums[i][j] = resume ? AT(c.data + i * c.row + j * LANES) : (vector){0};
    for (i64 k = 0; k < depth; k++, a.data += a.column, b.data += b.row) {
        vector row[WIDE];
        EACH(j, vectors) row[j] = AT(b.data + j * LANES);
        EACH(i, rows) EACH(j, vectors) sums[i][j] = multiply_add(sums[i][j], in_every_lane(a.data + i * a.row), row[j]);
    }
    EACH(i, rows) EACH(j, vectors) AT(c.data + i * c.row + j * LANES) = sums[i][j];
}

/* What is needed soon, and is fetched into L2 meanwhile: a few of its contiguous `runs` for each tile. */
typedef struct { const float *data; i64 runs, length, pitch, runs_a_tile; } Ahead;

INLINE void fetch(Ahead *next) {
    for (i64 n = LEAST(next->runs, next->runs_a_tile); n > 0; n--, next->runs--, next->data += next->pitch)
        for (i64 at = 0; at < next->length; at += LINE) PREFETCH(next->data + at);
}

INLINE void tiles_down(int vectors, Matrix a, Matrix b, Matrix c, i64 m, i64 depth, int resume, Ahead *next) {
    i64 i = 0;
    for (; i + TALL <= m; i += TALL) {
        if (vectors == WIDE) fetch(next);
        tile(TALL, vectors, from(a, i, 0), b, from(c, i, 0), depth, resume);
    }
    for (; i + 2 <= m; i += 2) tile(2, vectors, from(a, i, 0), b, from(c, i, 0), depth, resume);
    if (i < m) tile(1, vectors, from(a, i, 0), b, from(c, i, 0), depth, resume);
}

/* B's and C's rows are contiguous and have room for whole vectors. */
APART void tiles(Matrix a, Matrix b, Matrix c, i64 m, i64 width, i64 depth, int resume, Ahead *next) {
    if (width > PANEL - LANES) return tiles_down(WIDE, a, b, c, m, depth, resume, next);
    i64 j = 0;
    if (WIDE > 2 && width > LANES) tiles_down(2, a, b, c, m, depth, resume, next), j = 2 * LANES;
    if (j < width) tiles_down(1, a, from(b, 0, j), from(c, 0, j), m, depth, resume, next);
}

INLINE Ahead ahead(Matrix x, i64 rows, i64 columns, i64 tiles) {
    Ahead next = x.column == 1 ? (Ahead){x.data, rows, columns, x.row} : (Ahead){x.data, columns, rows, x.column};
    next.runs_a_tile = tiles > 3 && (x.column == 1 || x.row == 1) ? next.runs / tiles + 1 : 0;
    return next;
}

/* Panels are taken downwards if all of A stays in L2 meanwhile. If not, they are taken across, so that C does. */
static void multiply_rows(Matrix a, Matrix b, Matrix c, i64 m, i64 n, i64 k) {
    enum { STAGED = 8 * TALL };
    float packed[DEEP * PANEL] __attribute__((aligned(64))), staged[STAGED * PANEL] __attribute__((aligned(64)));
    Matrix stage = {staged, 0, PANEL, 1};
    int is_across = m * k > FITS_L2 && n < k;
    for (i64 j = 0, done = 0, next_j, next_done; j < n && done < k; j = next_j, done = next_done) {
        if (is_across) next_j = j + PANEL < n ? j + PANEL : 0, next_done = next_j ? done : done + DEEP;
        else next_done = done + DEEP < k ? done + DEEP : 0, next_j = next_done ? j : j + PANEL;
        i64 width = LEAST(PANEL, n - j), depth = LEAST(DEEP, k - done);
        Ahead next = {0};
        if (k * n > FITS_L2 && next_j < n && next_done < k)
            next = ahead(from(b, next_done, next_j), LEAST(DEEP, k - next_done), LEAST(PANEL, n - next_j), m / TALL);
        Matrix panel = from(b, done, j);
        int is_ragged = width % LANES != 0, is_scattered = b.row > PANEL && m > 2 * TALL;
        if (b.column != 1 || is_ragged || is_scattered)
            pack(panel = (Matrix){packed, 0, PANEL, 1}, from(b, done, j), depth, width);
        if (c.column == 1 && !is_ragged) {
            tiles(from(a, 0, done), panel, from(c, 0, j), m, width, depth, done > 0, &next);
            continue;
        }
        for (i64 i = 0; i < m; i += STAGED) { /* C cannot take whole vectors. */
            i64 rows = LEAST(STAGED, m - i);
            if (done) copy(stage, from(c, i, j), rows, width);
            tiles(from(a, i, done), panel, stage, rows, width, depth, done > 0, &next);
            copy(from(c, i, j), stage, rows, width);
        }
    }
}

#if SPARSE
enum { SPARSE_BLOCK = 256 };

static int sparse_block(Matrix a, Matrix b, Matrix c, i64 m, i64 n, i64 k) {
    float left[SPARSE_BLOCK * BITS] __attribute__((aligned(64))), right[BITS * BROAD] __attribute__((aligned(64)));
    for (i64 done = 0; done < k; done += BITS) {
        i64 depth = LEAST(BITS, k - done);
        Matrix rows = from(a, 0, done);
        if (a.column != 1 || depth < BITS) pack(rows = (Matrix){left, 0, BITS, 1}, from(a, 0, done), m, depth);
        for (i64 j = 0; j < n; j += BROAD) {
            i64 width = LEAST(BROAD, n - j);
            pack((Matrix){right, 0, width, 1}, from(b, done, j), depth, width);
            if (!is_finite(right, depth * width)) return 0;
            if (!sparse_panel(rows, right, from(c, 0, j), m, width, depth, done > 0)) return 0;
        }
    }
    return 1;
}

/* Returns whether it has made the product, which it does where that is faster. */
static int multiply_sparse(Matrix a, Matrix b, Matrix c, i64 m, i64 n, i64 k) {
    if (m < 32 || k < 32 || n % (BROAD / 2) || c.column != 1 || (a.column != 1 && a.row != 1)) return 0;
    int percent = a.column == 1 ? percent_nonzero(a, m, k) : percent_nonzero(transposed(a), k, m) + TO_TRANSPOSE;
    if (percent > (n >= BROAD ? PAYS_IF_BROAD : PAYS_IF_HALF)) return 0;
    for (i64 i = 0; i < m; i += SPARSE_BLOCK)
        for (i64 j = 0; j < n; j += SPARSE_BLOCK) {
            i64 rows = LEAST(SPARSE_BLOCK, m - i), columns = LEAST(SPARSE_BLOCK, n - j);
            if (!sparse_block(from(a, i, 0), from(b, 0, j), from(c, i, j), rows, columns, k)) return 0;
        }
    return 1;
}
#else
#define multiply_sparse(...) 0
#endif

static void multiply(Matrix a, Matrix b, Matrix c, i64 m, i64 n, i64 k) {
    enum { ROWS = 86 * TALL };
    if (multiply_sparse(a, b, c, m, n, k)) return;
    for (i64 i = 0; i < m; i += ROWS) multiply_rows(from(a, i, 0), b, from(c, i, 0), LEAST(ROWS, m - i), n, k);
}

/* LANES elements of C, as `rows` rows. A tile that overhangs repeats the last row or column. */
INLINE void dots(int rows, Matrix a, Matrix b, Matrix c, i64 m, i64 n, i64 k) {
    const int columns = LANES / rows;
    vector sums[LANES];
    EACH(i, LANES) sums[i] = (vector){0};
    for (i64 at = 0; at < k; at += LANES)
        EACH(i, LANES) {
            vector row = AT(a.data + LEAST(i / columns, m - 1) * a.row + at);
            sums[i] = multiply_add(sums[i], row, AT(b.data + LEAST(i % columns, n - 1) * b.column + at));
        }
    EACH(round, __builtin_ctz(LANES)) /* Each round halves the vectors, until lane i of the first is the ith total. */
        EACH(i, LANES / 2 >> round) {
            vector one = sums[i], other = sums[i + (LANES / 2 >> round)];
            sums[i] = SHUFFLE(one, other, ZIP(0)) + SHUFFLE(one, other, ZIP(LANES / 2));
        }
    for (i64 i = 0; i < LEAST(rows, m); i++)
        for (i64 j = 0; j < LEAST(columns, n); j++) *from(c, i, j).data = sums[0][i * columns + j];
}

/* With so few rows, transposing B would cost more than multiplying it, so its columns are read as they lie. */
APART void multiply_narrow(Matrix a, Matrix b, Matrix c, i64 m, i64 n, i64 k) {
    for (i64 j = 0; j < n; j += m == 1 ? LANES : LANES / 4)
        if (m == 1) dots(1, a, from(b, 0, j), from(c, 0, j), 1, n - j, k);
        else for (i64 i = 0; i < m; i += 4) dots(4, from(a, i, 0), from(b, 0, j), from(c, i, j), m - i, n - j, k);
}

/* bands.py cuts no product into parts so small that this would change. */
static int is_narrow(Product p) {
    return LEAST(p.m, p.n) <= 8 && p.a.column == 1 && p.b.row == 1 && p.k % LANES == 0 && p.k >= 128;
}

/* Rough cycles: multiply-adds, packing B, and staging C. */
static i64 cost(Matrix b, Matrix c, i64 m, i64 n, i64 k) {
    i64 vectors = (n + LANES - 1) / LANES, is_ragged = n % LANES != 0;
    i64 packing = b.column == 1 && !is_ragged ? 0 : b.row == 1 && k >= 4 && n >= LANES ? 3 * vectors * k : n * k;
    return m * vectors * k / 2 + packing + (c.column == 1 && !is_ragged ? 0 : m * n * (1 + 2 * ((k - 1) / DEEP)));
}

/* One of `shares` parts of the work: some of the rows or, where they are few, some of the columns. */
static void multiply_share(Product p, i64 share, i64 shares) {
    int by_rows = 2 * p.m >= p.n;
    i64 total = by_rows ? p.m : p.n;
    i64 each = shares == 1 ? total : ((total + shares - 1) / shares + LANES - 1) / LANES * LANES;
    i64 start = share * each, count = LEAST(each, total - start), i = by_rows ? start : 0, j = start - i;
    for (; count > 0 && p.batches--; p.a.data += p.a.batch, p.b.data += p.b.batch, p.c.data += p.c.batch)
        (is_narrow(p) ? multiply_narrow : multiply)(
            from(p.a, i, 0), from(p.b, 0, j), from(p.c, i, j), by_rows ? count : p.m, by_rows ? p.n : count, p.k);
}

int product(const Product *given) {
    Product p = *given;
    i64 turned_cost = cost(transposed(p.a), transposed(p.c), p.n, p.m, p.k);
    if (is_narrow(p) ? p.n < p.m : turned_cost < cost(p.b, p.c, p.m, p.n, p.k))
        p = (Product){transposed(p.b), transposed(p.a), transposed(p.c), p.batches, p.n, p.m, p.k, p.threads};
    if (p.threads == 1 || p.batches * p.m * p.n * (p.k + LANES) < 1 << 19) return multiply_share(p, 0, 1), 0;
#pragma omp parallel for num_threads(p.threads)
    for (i64 share = 0; share < p.threads; share++) multiply_share(p, share, p.threads);
    return 0;
}
