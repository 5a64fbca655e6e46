// Seeded runs of all that a server does to a cache. After every operation, each row that a sequence holds is compared
// with the true one and with what the cache gave for it before. $TEST_OPERATIONS and $TEST_SEEDS make the runs longer.
#include "shapes.h"

#include <stdlib.h>

enum { SAVES = 4 };

// What the cache last gave for a cell.
typedef struct {
    bool is_known;
    bool is_sealed;
    int codings;     // of its key, beyond the first
    float errors[2]; // squared, from the true row
} history;

typedef struct {
    saved_sequence rows;
    history *histories;
} save;

typedef struct {
    rig *host;
    uint64_t seed;
    int sequences;
    history *cells;
    save saves[SAVES];
    float *held[2];  // the rows that the cache gave, by side and cell
    double usual[2]; // the mean squared error of a sealed row in one long sequence
    double usual_in_window[2];
    long sealed_rows;
    long recoded_rows;
    bool reached[3]; // the limits on slots, frames and bases
} run;

static int below(run *self, int limit) {
    return (int)(tq_mix(self->seed++) % (uint64_t)limit);
}

// Small numbers are as likely as large ones.
static int up_to(run *self, int most) {
    const int limit = 2 << below(self, 10);
    return 1 + below(self, TQ_CLAMP(most, 1, limit));
}

static int setting(const char *name, int usual) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, nullptr, 10) : usual;
}

static int room_for(const rig *host, int sequence) {
    int count = 0;
    for (int i = 0; i < stream_cells(host); i++) {
        count += host->members[first_cell_of(host, sequence) + i] == 0;
    }
    return count;
}

static bool holds_cells(const rig *host, int sequence) {
    rig_set all = 0;
    for (int cell = 0; cell < host->options.config.cells; cell++) {
        all |= host->members[cell];
    }
    return all >> sequence & 1;
}

static float squared_error(const rig *host, tq_side side, const tq_half *rows, int cell) {
    float error = 0;
    for (size_t i = 0; i < row_size(host, side); i++) {
        const float miss =
            tq_half_to_float(rows[(size_t)cell * row_size(host, side) + i]) - exact_row(host, side, cell)[i];
        error += miss * miss;
    }
    return error;
}

static void measure_usual_errors(run *self, rig_options options) {
    options.streams = 1;
    options.config.cells = 1024;
    rig *control = rig_create(options);
    rig_fill(control, 1, 1024, 128);
    for (tq_side side = TQ_KEYS; side <= last_side(control); side++) {
        tq_half *rows = rig_decode(control, side, 1024);
        const int sealed = 1024 - rig_window_cells(control, 0);
        for (int cell = 0; cell < 1024; cell++) {
            const double error = squared_error(control, side, rows, cell);
            if (tq_slot_of(control->cache, cell) == TQ_NONE) {
                self->usual[side] += error / sealed;
            } else {
                self->usual_in_window[side] += error / (1024 - sealed);
            }
        }
        free(rows);
    }
    rig_destroy(control);
}

// ---- What must hold ----

// turbo4's squared error is under a hundredth of a row's size, and another token's row is off by twice that size. So
// the limit for one row lies midway, in logarithms, and that for their mean lies near the usual error. Rounding to f16
// and labels move a sealed row's error by far less than a coding does.
static void check_row(run *self, tq_side side, int cell, float error) {
    history *past = &self->cells[cell];
    const bool has_changed = fabsf(error - past->errors[side]) > 0.05 * self->usual[side];
    if (past->is_sealed && has_changed) {
        assert_int_equal(side, TQ_KEYS); // nothing ever codes a value twice
        past->codings++;
        self->recoded_rows++;
    }
    assert_below(error, 16 * (1 + (side == TQ_KEYS ? past->codings : 0)) * self->usual[side]);
    past->errors[side] = error;
}

static void check_side(run *self, tq_side side) {
    rig *host = self->host;
    const int cells = host->options.config.cells;
    tq_half *rows = rig_decode(host, side, cells);
    double errors = 0;
    double expected = TQ_SEAL_BATCH * self->usual[side]; // a few rows may be unlucky together
    for (int cell = 0; cell < cells; cell++) {
        const history *past = &self->cells[cell];
        if (host->members[cell]) {
            check_row(self, side, cell, squared_error(host, side, rows, cell));
            const bool is_sealed = past->is_sealed || tq_slot_of(host->cache, cell) == TQ_NONE;
            errors += past->errors[side];
            expected += is_sealed ? (1 + (side == TQ_KEYS ? past->codings : 0)) * self->usual[side]
                                  : self->usual_in_window[side];
        }
    }
    assert_below(errors, 1.5 * expected);
    host->cache->engine->widen(rows, self->held[side], cells * (int)row_size(host, side));
    free(rows);
}

static void check_rows(run *self) {
    const rig *host = self->host;
    const int cells = host->options.config.cells;
    for (tq_side side = TQ_KEYS; side <= last_side(host); side++) {
        check_side(self, side);
    }
    for (int cell = 0; cell < cells; cell++) {
        history *past = &self->cells[cell];
        if (!host->members[cell]) {
            *past = (history){};
            continue;
        }
        past->is_known = true;
        if (!past->is_sealed && tq_slot_of(host->cache, cell) == TQ_NONE) {
            past->is_sealed = true;
            self->sealed_rows++;
        }
    }
}

// Compares the last output with attention in floats over the rows that were checked last, and any new ones. Only the
// kernels' rounding lies between them, and one query alone may have three times its usual effect.
static void check_attention(run *self) {
    rig *host = self->host;
    const tq_config *config = &host->options.config;
    float *exact[2] = {host->keys, host->values};
    for (int cell = 0; cell < config->cells; cell++) {
        for (tq_side side = TQ_KEYS; host->members[cell] && side <= TQ_VALUES; side++) {
            const size_t size = row_size(host, side);
            if (!self->cells[cell].is_known) {
                memcpy(self->held[side] + (size_t)cell * size, exact_row(host, side, cell), size * sizeof(float));
            } else if (side > last_side(host)) {
                memcpy(self->held[side] + (size_t)cell * size,
                       self->held[TQ_KEYS] + (size_t)cell * row_size(host, TQ_KEYS), size * sizeof(float));
            }
        }
    }
    host->keys = self->held[TQ_KEYS];
    host->values = self->held[TQ_VALUES];
    const double error = rig_error(host);
    host->keys = exact[TQ_KEYS];
    host->values = exact[TQ_VALUES];
    assert_below(error, 3 * KERNEL_ERROR);
}

static void check_budget(run *self) {
    const tq_cache *cache = self->host->cache;
    check_bookkeeping(cache);
    assert_in_range(cache->slot_count, 0, cache->layout.slots);
    self->reached[0] |= cache->slot_count > cache->layout.slots - TQ_SEAL_BATCH;
    self->reached[1] |= cache->frames_in_use == cache->layout.frames;
    self->reached[2] |= cache->basis_count == cache->layout.bases - 1;
}

// ---- Operations ----

static void clear(run *self, int sequence) {
    rig_remove(self->host, sequence, INT32_MIN, INT32_MAX);
    self->host->next_position[sequence] = 0;
    for (int cell = 0; cell < self->host->options.config.cells; cell++) {
        if (!self->host->members[cell]) {
            self->cells[cell] = (history){};
        }
    }
}

static void append(run *self, int first) {
    rig *host = self->host;
    const bool has_streams = host->options.streams > 1;
    const int wanted = below(self, 2) ? 1 : up_to(self, has_streams ? self->sequences - first : self->sequences);
    rig_set sequences = 0;
    int room = room_for(host, first);
    for (int i = 0; i < wanted; i++) {
        const int sequence = has_streams || i == 0 ? first + i : below(self, self->sequences);
        sequences |= only(sequence);
        host->text[sequence] = tq_mix(self->seed++);
        room = TQ_MIN(room, room_for(host, sequence) / (has_streams ? 1 : wanted));
    }
    if (room == 0) {
        clear(self, first + (has_streams ? below(self, wanted) : 0));
        return;
    }
    rig_step(host, sequences, up_to(self, TQ_MIN(room, 400 / wanted)));
    check_attention(self);
}

static void copy(run *self, int from) {
    rig *host = self->host;
    const int to = below(self, self->sequences);
    if (to == from) {
        return;
    }
    clear(self, to);
    rig_share(host, from, to);
    if (host->options.streams > 1) {
        memcpy(self->cells + first_cell_of(host, to), self->cells + first_cell_of(host, from),
               (size_t)stream_cells(host) * sizeof *self->cells);
    }
}

// Sequences that share the moved cells go on from past them.
static void shift(run *self, int sequence) {
    rig *host = self->host;
    const int first = below(self, host->next_position[sequence] + 1);
    const int move = up_to(self, 100);
    rig_shift(host, sequence, first, move, true);
    for (int other = 0; host->options.streams == 1 && other < self->sequences; other++) {
        if (other != sequence && host->next_position[other] > 0) {
            host->next_position[other] += move;
        }
    }
}

static void save_sequence(run *self, int sequence) {
    save *kept = &self->saves[below(self, SAVES)];
    saved_free(&kept->rows);
    kept->rows = rig_save(self->host, sequence);
    kept->histories = fresh(kept->histories, (size_t)kept->rows.count, sizeof *kept->histories);
    if (below(self, 4) == 0) {
        saved_as_stock(self->host, &kept->rows);
        return;
    }
    for (int cell = 0, row = 0; row < kept->rows.count; cell++) {
        if (self->host->members[cell] >> sequence & 1) {
            kept->histories[row++] = self->cells[cell];
        }
    }
}

static void restore(run *self, int sequence) {
    const save *kept = &self->saves[below(self, SAVES)];
    clear(self, sequence);
    if (kept->rows.count == 0 || kept->rows.count > room_for(self->host, sequence)) {
        return;
    }
    rig_restore(self->host, sequence, &kept->rows, 0);
    for (int cell = 0, row = 0; row < kept->rows.count; cell++) {
        if (self->host->members[cell] >> sequence & 1) {
            self->cells[cell] = kept->histories[row++];
        }
    }
}

// Returns the sequence that it chose.
static int operate(run *self) {
    rig *host = self->host;
    // A few sequences get most of the work, so that some grow long.
    const int sequence = up_to(self, self->sequences) - 1;
    const int length = host->next_position[sequence];
    const int kind = below(self, 24);
    if (kind == 0) {
        clear(self, sequence);
    } else if (kind <= 2) {
        const int dropped = up_to(self, length);
        rig_remove(host, sequence, TQ_MAX(length - dropped, 0), INT32_MAX);
    } else if (kind == 3) {
        const int first = below(self, length + 1);
        const int end = first + up_to(self, length / 4);
        rig_remove(host, sequence, first, TQ_MIN(end, length - 1)); // leaves holes for others to fill
    } else if (kind == 4) {
        copy(self, sequence);
    } else if (kind <= 6) {
        shift(self, sequence);
    } else if (kind <= 8) {
        save_sequence(self, sequence);
    } else if (kind <= 11) {
        restore(self, sequence);
    } else if (kind == 12 && below(self, 4) == 0) {
        host->cache->clock += 10000; // all sequences are idle for long
    } else {
        append(self, sequence);
    }
    return sequence;
}

// The outputs of one request, in its prompt and its answer, as a hash.
static uint64_t serve_request(rig *host) {
    uint64_t hash = 0;
    host->text[0] = 0;
    for (int step = 0; host->next_position[0] + 100 <= TQ_MIN(stream_cells(host), 900); step++) {
        rig_step(host, 1, step % 4 == 0 ? 100 : 1);
        hash = tq_hash_words(hash, host->output, rig_output_size(host) * sizeof(float), UINT64_MAX);
    }
    return hash;
}

static void check_that_history_has_no_say(run *self) {
    for (int sequence = 0; sequence < self->sequences; sequence++) {
        clear(self, sequence);
    }
    const uint64_t after_all = serve_request(self->host);
    rig_restart(self->host);
    assert_int_equal(serve_request(self->host), after_all);
}

static run run_with(rig_options options, int sequences, uint64_t seed) {
    run self = {.host = rig_create(options), .seed = seed << 40, .sequences = sequences};
    self.cells = fresh(nullptr, (size_t)options.config.cells, sizeof *self.cells);
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        self.held[side] = fresh(nullptr, (size_t)options.config.cells * row_size(self.host, side), sizeof(float));
    }
    measure_usual_errors(&self, options);
    for (int i = 0; i < setting("TEST_OPERATIONS", 400); i++) {
        const int sequence = operate(&self);
        check_rows(&self);
        if (holds_cells(self.host, sequence)) {
            rig_probe(self.host, sequence, 1);
            check_attention(&self);
        }
        check_budget(&self);
    }
    check_that_history_has_no_say(&self);
    print_message("seed %2d: %6ld rows sealed, %5ld coded again\n", (int)seed, self.sealed_rows, self.recoded_rows);
    assert_true(self.sealed_rows > 0);
    for (int i = 0; i < SAVES; i++) {
        saved_free(&self.saves[i].rows);
        free(self.saves[i].histories);
    }
    free(self.cells);
    free(self.held[TQ_KEYS]);
    free(self.held[TQ_VALUES]);
    rig_destroy(self.host);
    return self;
}

static rig_options options_for(uint64_t seed, int cells, int sequences) {
    const tq_config shapes[] = {
        {TQ_TURBO4, TQ_TURBO4, .heads = 1},
        {TQ_TURBO4, .heads = 1, .key_size = 96, .value_size = 64, .values_in_keys = true},
        {TQ_TURBO4, TQ_Q8_0, .heads = 2, .key_size = 32},
    };
    rig_options options = {
        .config = shapes[seed % COUNT(shapes)], .gqa = 1, .cell_lists = seed % 2, .workers = 1 + (int)(seed % 3)};
    options.config.cells = cells;
    options.sequences = sequences;
    return options;
}

// Only keys whose frames were saved with too few rows may be coded again. Roll-backs and holes make many of those here.
static void with_a_window_for_each_sequence_rows_keep_their_codes(void **) {
    for (uint64_t seed = 0; seed < (uint64_t)setting("TEST_SEEDS", 3); seed++) {
        const int sequences = seed % 2 ? 4 : 12;
        rig_options streams = options_for(seed, sequences * 500, sequences);
        streams.streams = sequences;
        const run runs[] = {run_with(options_for(seed, 4000, sequences), sequences, seed),
                            run_with(streams, sequences, seed)};
        for (int i = 0; i < COUNT(runs); i++) {
            assert_below((double)runs[i].recoded_rows, 0.02 * (double)runs[i].sealed_rows);
        }
    }
}

static void with_128_sequences_in_tables_for_one_every_limit_is_met_and_nothing_fails(void **) {
    bool reached[3] = {false};
    for (uint64_t seed = 0; seed < (uint64_t)setting("TEST_SEEDS", 3); seed++) {
        rig_options streams = options_for(seed, RIG_SEQUENCES * (seed % 2 ? 40 : 128), 1);
        streams.streams = RIG_SEQUENCES;
        const run runs[] = {run_with(options_for(seed, 2500, 1), RIG_SEQUENCES, seed),
                            run_with(streams, RIG_SEQUENCES, seed)};
        for (int i = 0; i < COUNT(reached); i++) {
            reached[i] |= runs[0].reached[i] || runs[1].reached[i];
        }
    }
    assert_true(reached[0] && reached[1] && reached[2]);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(with_a_window_for_each_sequence_rows_keep_their_codes),
        cmocka_unit_test(with_128_sequences_in_tables_for_one_every_limit_is_met_and_nothing_fails),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
