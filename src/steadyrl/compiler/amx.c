/* The products of matmul.c, convolve.c and spread.c for pairs of bfloat16, on Intel's tile registers (AMX).
   One instruction adds the product of two 16 by 16 blocks of words to a third, so each element is summed 16 words at
   a time in the order of k, whatever the blocking, the orientation or the threads. */
enum { SIDE = 16, AREA = SIDE * SIDE, BLOCK = 16 * SIDE, WORTH_THREADS = 1 << 21 };

#define ROUNDED_UP(count) (((count) + SIDE - 1) / SIDE * SIDE)
#define MOVE(instruction, place, pitch) __asm__ volatile(instruction ::"r"(place), "r"(4 * (pitch)) : "memory")
#define LOAD(tile, place, pitch) MOVE("tileloadd (%0,%1), %%tmm" #tile, place, pitch)
#define STORE(tile, place, pitch) MOVE("tilestored %%tmm" #tile ", (%0,%1)", place, pitch)
#define ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define MULTIPLY_ADD(sum, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #sum ::)

/* Where each row or column lies: in a table, or else a stride apart. */
typedef struct { i64 stride; const i64 *table; } Axis;
typedef struct { float *data; Axis row, column; } Operand;
/* Tiles as they are loaded: how far apart the rows of one are, the tiles down, and the tiles across. */
typedef struct { float *data; i64 pitch, down, across; } Tiles;

INLINE i64 offset(Axis axis, i64 index) { return axis.table ? axis.table[index] : index * axis.stride; }
INLINE Operand turned(Operand x) { return (Operand){x.data, x.column, x.row}; }
INLINE Operand strided(float *data, i64 row, i64 column) { return (Operand){data, {row}, {column}}; }
INLINE Tiles in_place(Operand x) { return (Tiles){x.data, x.row.stride, SIDE * x.row.stride, SIDE}; }

INLINE Operand part(Operand x, i64 row, i64 column) {
    if (x.row.table) x.row.table += row;
    if (x.column.table) x.column.table += column;
    return x.data += row * x.row.stride + column * x.column.stride, x;
}

INLINE int is_whole_tiles(Operand x, i64 rows, i64 columns) {
    return !x.row.table && x.column.stride == 1 && rows % SIDE == 0 && columns % SIDE == 0;
}

/* A bit for the last lane of each run of neighbours in memory, among the first `count` from `first` on. */
INLINE unsigned ends_of_runs(Axis axis, i64 first, int count) {
    typedef i64 offsets __attribute__((vector_size(64)));
    unsigned inner = (1 << (count - 1)) - 1, ends = inner + 1;
    if (!axis.table) return axis.stride == 1 ? ends : ends | inner;
    EACH(half, 2) {
        const i64 *table = axis.table + first + 8 * half;
        offsets own = __builtin_ia32_loaddqudi512_mask(table, (offsets){0}, inner >> 8 * half);
        offsets next = __builtin_ia32_loaddqudi512_mask(table + 1, (offsets){0}, inner >> 8 * half);
        ends |= __builtin_ia32_cmpq512_mask(own + 1, next, 4 /* not equal */, inner >> 8 * half) << 8 * half;
    }
    return ends;
}

/* Rough cycles to copy a vector, if it is read along the rows or, with `turning`, down the columns and transposed. */
INLINE int cycles(Operand x, i64 rows, i64 columns, int turning) {
    Axis along = turning ? x.row : x.column;
    return __builtin_popcount(ends_of_runs(along, 0, LEAST(SIDE, turning ? rows : columns))) + 3 * turning;
}

INLINE void transpose(vector block[SIDE]) {
    vector zipped[SIDE];
    EACH(round, 4) { /* Zipping the two halves log2(SIDE) times transposes. */
        EACH(i, SIDE / 2) {
            zipped[2 * i] = SHUFFLE(block[i], block[i + SIDE / 2], ZIP(0));
            zipped[2 * i + 1] = SHUFFLE(block[i], block[i + SIDE / 2], ZIP(SIDE / 2));
        }
        EACH(i, SIDE) block[i] = zipped[i];
    }
}

/* Copies up to SIDE rows, run by run, into tiles that lie `step` apart and are filled up with zeros. */
APART void pack_strip(float *to, i64 step, const Operand *x, i64 first_row, i64 rows, i64 columns, int turning) {
    const float *starts[SIDE];
    for (int i = 0; i < SIDE; i++) starts[i] = x->data + offset(x->row, first_row + LEAST(i, rows - 1));
    for (i64 j = 0; j < columns; j += SIDE, to += step) {
        vector block[SIDE];
        EACH(i, SIDE) block[i] = (vector){0};
        unsigned ends = ends_of_runs(x->column, j, LEAST(SIDE, columns - j));
        for (int lane = 0, end; ends; lane = end, ends &= ends - 1) {
            end = __builtin_ctz(ends) + 1;
            i64 shift = offset(x->column, j + lane) - lane;
            unsigned short lanes = (1 << end) - (1 << lane);
            EACH(i, SIDE) block[i] = __builtin_ia32_loadups512_mask(starts[i] + shift, block[i], lanes);
        }
        if (rows < SIDE) EACH(i, SIDE) block[i] = (vector)((words)block[i] & -(i < rows));
        if (turning) transpose(block);
        EACH(i, SIDE) AT(to + i * SIDE) = block[i];
    }
}

/* Rows that lie far apart would evict each other, so they stay in place only if they are `read_once`. */
static Tiles as_tiles(float *room, Operand x, i64 rows, i64 columns, int read_once) {
    if (is_whole_tiles(x, rows, columns) && (read_once || x.row.stride <= 4 * SIDE || x.row.stride / SIDE % 4))
        return in_place(x);
    Tiles tiles = {room, SIDE, ROUNDED_UP(columns) * SIDE, AREA};
    Operand other = turned(x);
    if (cycles(x, rows, columns, 0) <= cycles(x, rows, columns, 1))
        for (i64 i = 0; i < rows; i += SIDE)
            pack_strip(room + i / SIDE * tiles.down, AREA, &x, i, rows - i, columns, 0);
    else
        for (i64 j = 0; j < columns; j += SIDE)
            pack_strip(room + j * SIDE, tiles.down, &other, j, columns - j, rows, 1);
    return tiles;
}

/* One or two tiles of C each way. Registers 0 to 3 hold them, 4 and 5 A, and 6 and 7 B. */
INLINE void multiply_tiles(int is_tall, int is_wide, Tiles a, Tiles b, Tiles c, i64 depth, int resume) {
    if (resume) {
        LOAD(0, c.data, c.pitch);
        if (is_wide) LOAD(1, c.data + c.across, c.pitch);
        if (is_tall) LOAD(2, c.data + c.down, c.pitch);
        if (is_tall && is_wide) LOAD(3, c.data + c.down + c.across, c.pitch);
    } else {
        ZERO(0); ZERO(1); ZERO(2); ZERO(3);
    }
    for (i64 k = 0; k < depth; k += SIDE, a.data += a.across, b.data += b.down) {
        LOAD(4, a.data, a.pitch);
        LOAD(6, b.data, b.pitch);
        MULTIPLY_ADD(0, 4, 6);
        if (is_wide) { LOAD(7, b.data + b.across, b.pitch); MULTIPLY_ADD(1, 4, 7); }
        if (is_tall) { LOAD(5, a.data + a.down, a.pitch); MULTIPLY_ADD(2, 5, 6); }
        if (is_tall && is_wide) MULTIPLY_ADD(3, 5, 7);
    }
    STORE(0, c.data, c.pitch);
    if (is_wide) STORE(1, c.data + c.across, c.pitch);
    if (is_tall) STORE(2, c.data + c.down, c.pitch);
    if (is_tall && is_wide) STORE(3, c.data + c.down + c.across, c.pitch);
}

/* C has room for whole tiles, and at most BLOCK columns. A block of B stays in L2, and two strips of A in L1. */
APART void multiply_into_tiles(Operand a, Operand b, Operand c, i64 m, i64 n, i64 k) {
    float left[2 * SIDE * BLOCK] __attribute__((aligned(64))), right[BLOCK * BLOCK] __attribute__((aligned(64)));
    for (i64 done = 0, depth; done < k; done += depth) {
        depth = k - done <= BLOCK ? k - done : k - done < 2 * BLOCK ? ROUNDED_UP((k - done) / 2) : BLOCK;
        Tiles block = as_tiles(right, part(b, done, 0), depth, n, m <= 2 * SIDE);
        for (i64 i = 0; i < m; i += 2 * SIDE) {
            Tiles strips = as_tiles(left, part(a, i, done), LEAST(2 * SIDE, m - i), depth, n <= 2 * SIDE);
            Tiles panel = block;
            for (i64 j = 0; j < n; j += 2 * SIDE, panel.data += 2 * panel.across)
                multiply_tiles(m - i > SIDE, n - j > SIDE, strips, panel, in_place(part(c, i, j)), depth, done > 0);
        }
    }
}

static void unpack(Operand c, Operand sums, i64 m, i64 n) {
    int turning = c.column.stride != 1 && c.row.stride == 1;
    for (i64 i = 0; i < m; i += SIDE)
        for (i64 j = 0; j < n; j += SIDE) {
            vector block[SIDE];
            EACH(row, SIDE) block[row] = AT(part(sums, i + row, j).data);
            if (turning) transpose(block);
            Operand to = turning ? turned(part(c, i, j)) : part(c, i, j);
            int rows = LEAST(SIDE, turning ? n - j : m - i), columns = LEAST(SIDE, turning ? m - i : n - j);
            for (int row = 0; row < rows; row++, to.data += to.row.stride)
                if (to.column.stride == 1) __builtin_ia32_storeups512_mask(to.data, block[row], (1 << columns) - 1);
                else for (int lane = 0; lane < columns; lane++) to.data[lane * to.column.stride] = block[row][lane];
        }
}

static void multiply(Operand a, Operand b, Operand c, i64 m, i64 n, i64 k) {
    float staged[BLOCK * (BLOCK + SIDE)] __attribute__((aligned(64)));
    for (i64 j = 0; j < n; j += BLOCK) {
        i64 width = LEAST(BLOCK, n - j);
        if (is_whole_tiles(c, m, width)) {
            multiply_into_tiles(a, part(b, 0, j), part(c, 0, j), m, width, k);
            continue;
        }
        Operand sums = strided(staged, ROUNDED_UP(width) | SIDE, 1);
        for (i64 i = 0; i < m; i += BLOCK) {
            multiply_into_tiles(part(a, i, 0), part(b, 0, j), sums, LEAST(BLOCK, m - i), width, k);
            unpack(part(c, i, j), sums, LEAST(BLOCK, m - i), width);
        }
    }
}

/* PyTorch sets the registers up in its own way, so each call does it again. */
static void take_tiles(void) {
    static const struct { char palette, reserved[15]; short bytes[16]; char rows[16]; } shapes = {
        1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes));
}
static void release_tiles(void) { __asm__ volatile("tilerelease"); }

static i64 copying(Operand x, i64 rows, i64 columns) {
    return rows * columns * LEAST(cycles(x, rows, columns, 0), cycles(x, rows, columns, 1));
}

/* Turns the product around where that leaves less to transpose, and shares out its longer side. */
static void multiply_on(i64 threads, Operand a, Operand b, Operand c, i64 m, i64 n, i64 k) {
    if (copying(turned(a), k, m) + copying(turned(b), n, k) + copying(turned(c), n, m) <
        copying(a, m, k) + copying(b, k, n) + copying(c, m, n))
        return multiply_on(threads, turned(b), turned(a), turned(c), n, m, k);
    i64 total = m >= n ? m : n, shares = m * n * k < WORTH_THREADS ? 1 : threads;
    i64 each = ROUNDED_UP((total + shares - 1) / shares);
#pragma omp parallel for num_threads(threads) if (shares > 1)
    for (i64 start = 0; start < total; start += each) {
        take_tiles();
        if (m >= n) multiply(part(a, start, 0), b, part(c, start, 0), LEAST(each, m - start), n, k);
        else multiply(a, part(b, 0, start), part(c, 0, start), m, LEAST(each, n - start), k);
        release_tiles();
    }
}

INLINE Operand of_batch(Matrix x, i64 batch) { return strided(x.data + batch * x.batch, x.row, x.column); }

int product(const Product *p) {
    for (i64 batch = 0; batch < p->batches; batch++)
        multiply_on(p->threads, of_batch(p->a, batch), of_batch(p->b, batch), of_batch(p->c, batch), p->m, p->n, p->k);
    return 0;
}

int convolution(const Convolution *p) {
    Operand patches = {p->images, {0, p->rows}, {0, p->taps}};
    multiply_on(p->threads, patches, strided(p->b, p->n, 1), strided(p->c, p->n, 1), p->m, p->n, p->k);
    return 0;
}

/* A pixel's terms come in the order of the rows, as a later row reaches it by an earlier column. */
static void spread(const Spreading *p, i64 first_image, i64 images) {
    enum { ROWS = 2 * SIDE, COLUMNS = 8 * SIDE };
    float staged[ROWS * COLUMNS] __attribute__((aligned(64)));
    Operand a = strided(p->a, p->k, 1), b = strided(p->b, p->pitch, 1);
    i64 end = (first_image + images) * p->m, zeroed = first_image;
    for (i64 row = first_image * p->m; row < end; row += ROWS) {
        i64 rows = LEAST(ROWS, end - row);
        for (; zeroed * p->m < row + rows; zeroed++) __builtin_memset(p->images + zeroed * p->size, 0, 4 * p->size);
        for (i64 column = (p->n - 1) / COLUMNS * COLUMNS; column >= 0; column -= COLUMNS) {
            i64 width = LEAST(COLUMNS, p->n - column);
            multiply_into_tiles(part(a, row, 0), part(b, 0, column), strided(staged, COLUMNS, 1), rows, width, p->k);
            for (i64 j = width - SIDE; j >= 0; j -= SIDE) {
                float *place = p->images + p->columns[column + j];
                const i64 *offsets = p->rows + row;
                for (i64 i = 0; i < rows; i++) AT(place + offsets[i]) += AT(staged + i * COLUMNS + j);
            }
        }
    }
}

int spreading(const Spreading *p) {
    i64 shares = p->count * p->m * p->n * p->k < WORTH_THREADS ? 1 : p->threads;
    i64 each = (p->count + shares - 1) / shares;
#pragma omp parallel for num_threads(p->threads) if (shares > 1)
    for (i64 image = 0; image < p->count; image += each) {
        take_tiles();
        spread(p, image, LEAST(each, p->count - image));
        release_tiles();
    }
    return 0;
}
