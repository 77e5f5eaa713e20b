/* Calls of the C library, beside the same jobs written by hand for this one shape and dtype. */
#define _POSIX_C_SOURCE 200809L
#include <dlbridge.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { ROUNDS = 15, BLOCK = 32 };
static const DLDataType F32 = {kDLFloat, 32, 1}, F64 = {kDLFloat, 64, 1};

/* A square of floats, and what the last job has made of it. */
static int64_t side, len;
static float *values;
static dlb_tensor *square, *transposed, *ours;
static void *theirs;

static void check(int status) {
    if (status != DLB_OK) fprintf(stderr, "%s\n", dlb_last_error()), exit(1);
}

static dlb_tensor **our_result(void) {
    dlb_release(ours);
    return &ours;
}

static void *their_result(size_t bytes) {
    free(theirs);
    if (!(theirs = malloc(bytes))) abort();
    return theirs;
}

static void duplicate(void) { check(dlb_duplicate(square, NULL, our_result())); }

static void duplicate_by_hand(void) { memcpy(their_result(4 * len), values, 4 * len); }

static void cast(void) { check(dlb_cast(square, F64, 0, NULL, our_result())); }

static void cast_by_hand(void) {
    double *restrict out = their_result(8 * len);
    for (int64_t at = 0; at < len; at++) out[at] = values[at];
}

static void transpose(void) { check(dlb_contiguous(transposed, NULL, our_result())); }

static void transpose_by_hand(void) {
    float *restrict out = their_result(4 * len);
    for (int64_t top = 0; top < side; top += BLOCK)
        for (int64_t left = 0; left < side; left += BLOCK)
            for (int64_t row = top; row < side && row < top + BLOCK; row++)
                for (int64_t column = left; column < side && column < left + BLOCK; column++)
                    out[row * side + column] = values[column * side + row];
}

static void concat(void) {
    const dlb_tensor *parts[] = {square, square};
    check(dlb_concat(parts, 2, 1, NULL, NULL, our_result()));
}

static void concat_by_hand(void) {
    float *out = their_result(8 * len);
    for (int64_t half = 0; half < 2 * side; half++)
        memcpy(out + half * side, values + half / 2 * side, 4 * side);
}

static void export(void) {
    int64_t shape[] = {side, side};
    DLTensor raw = {.data = values, .device = {kDLCPU, 0}, .ndim = 2, .dtype = F32, .shape = shape};
    DLManagedTensorVersioned *managed;
    check(dlb_wrap(&raw, 0, NULL, NULL, our_result()));
    check(dlb_to_dlpack_versioned(ours, &managed));
    managed->deleter(managed);
}

static void delete_by_hand(DLManagedTensorVersioned *managed) { free(managed); }

static void export_by_hand(void) {
    DLManagedTensorVersioned *volatile managed = malloc(sizeof *managed + 4 * sizeof(int64_t));
    int64_t *axes = (int64_t *)(managed + 1);
    axes[0] = axes[1] = axes[2] = side, axes[3] = 1;
    *managed = (DLManagedTensorVersioned){
        .version = {1, 0},
        .deleter = delete_by_hand,
        .dl_tensor = {values, {kDLCPU, 0}, 2, F32, axes, axes + 2, 0},
    };
    managed->deleter(managed);
}

static double seconds_for(void (*job)(void), long calls) {
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (long call = 0; call < calls; call++) job();
    clock_gettime(CLOCK_MONOTONIC, &end);
    return (end.tv_sec - start.tv_sec + (end.tv_nsec - start.tv_nsec) * 1e-9) / calls;
}

static void race(void (*job)(void), void (*by_hand)(void)) {
    long calls = 1 + (long)(2e-3 / seconds_for(by_hand, 3));
    double best[] = {1e9, 1e9};
    for (int turn = 0; turn < 2 * ROUNDS; turn++) {
        double seconds = seconds_for(turn % 2 ? by_hand : job, calls);
        if (seconds < best[turn % 2]) best[turn % 2] = seconds;
    }
    size_t bytes;
    check(dlb_nbytes(ours, &bytes));
    if (memcmp(ours->dl.data, job == export ? values : theirs, bytes))
        fprintf(stderr, "the results differ\n"), exit(1);
    printf(" %.2f | %.2fx |", best[0] * 1e6, best[1] / best[0]);
}

static void make_square(int64_t new_side) {
    dlb_release(square), dlb_release(transposed);
    int64_t shape[] = {new_side, new_side};
    side = new_side, len = side * side;
    check(dlb_empty(shape, 2, F32, 0, (DLDevice){kDLCPU, 0}, &square));
    check(dlb_transpose(square, &transposed));
    values = square->dl.data;
    for (int64_t at = 0; at < len; at++) values[at] = (float)at;
}

int main(void) {
    const struct {
        const char *name;
        void (*job)(void), (*by_hand)(void);
    } jobs[] = {
        {"wrap and export", export, export_by_hand},
        {"duplicate", duplicate, duplicate_by_hand},
        {"cast to double", cast, cast_by_hand},
        {"transpose", transpose, transpose_by_hand},
        {"concat", concat, concat_by_hand},
    };
    const int64_t sides[] = {12, 200, 1500};
    puts("\n### The C library, in microseconds\n");
    puts("| Call | 12 x 12 | vs. by hand | 200 x 200 | vs. by hand | 1500 x 1500 | vs. by hand |");
    puts("| --- | ---: | ---: | ---: | ---: | ---: | ---: |");
    for (size_t row = 0; row < sizeof jobs / sizeof *jobs; row++) {
        printf("| %s |", jobs[row].name);
        for (size_t at = 0; at < sizeof sides / sizeof *sides; at++) {
            make_square(sides[at]);
            race(jobs[row].job, jobs[row].by_hand);
        }
        puts("");
    }
}
