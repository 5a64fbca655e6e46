// What a host does to sequences between steps.
#include "rig.h"

#include <stdlib.h>

void rig_remove(rig *host, int sequence, int first_position, int end_position) {
    for (int cell = 0; cell < host->options.config.cells; cell++) {
        if (host->positions[cell] >= first_position && host->positions[cell] < end_position) {
            host->members[cell] &= ~only(sequence);
        }
    }
    if (end_position >= host->next_position[sequence]) {
        host->next_position[sequence] = TQ_MIN(first_position, host->next_position[sequence]);
    }
}

static void copy_stream(rig *host, int from, int to) {
    enum { PIECE = 100 };
    const int source = first_cell_of(host, from);
    const int target = first_cell_of(host, to);
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        tq_half *rows = fresh(nullptr, PIECE * row_size(host, side), sizeof *rows);
        for (int done = 0; side <= last_side(host) && done < stream_cells(host); done += PIECE) {
            const int count = TQ_MIN(PIECE, stream_cells(host) - done);
            assert_ok(tq_cache_export(host->cache, side, source + done, count, rows));
            assert_ok(tq_cache_import(host->cache, side, target + done, count, rows));
        }
        memcpy(exact_row(host, side, target), exact_row(host, side, source),
               (size_t)stream_cells(host) * row_size(host, side) * sizeof(float));
        free(rows);
    }
    for (int i = 0; i < stream_cells(host); i++) {
        host->members[target + i] = host->members[source + i] ? only(to) : 0;
        host->positions[target + i] = host->positions[source + i];
    }
}

void rig_share(rig *host, int from, int to) {
    if (host->options.streams > 1) {
        copy_stream(host, from, to);
    }
    for (int cell = 0; host->options.streams == 1 && cell < host->options.config.cells; cell++) {
        host->members[cell] = (host->members[cell] & ~only(to)) | (host->members[cell] >> from & 1) << to;
    }
    host->next_position[to] = host->next_position[from];
    host->style[to] = host->style[from];
}

void rig_shift(rig *host, int sequence, int first_position, int move, bool tell_cache) {
    const tq_config *config = &host->options.config;
    int32_t *moves = fresh(nullptr, (size_t)config->cells, sizeof *moves);
    for (int cell = 0; cell < config->cells; cell++) {
        if ((host->members[cell] >> sequence & 1) && host->positions[cell] >= first_position) {
            moves[cell] = move;
            host->positions[cell] += move;
            rig_turn(host, move, exact_row(host, TQ_KEYS, cell), config->heads);
        }
    }
    host->next_position[sequence] += move;
    if (tell_cache) {
        assert_ok(tq_cache_shift(host->cache, moves, &(tq_positions){config->rope, host->frequencies, nullptr}));
    }
    free(moves);
}

// As llama.cpp does it: all keys in runs of cells, then all values.
static void transfer(rig *host, int sequence, const saved_sequence *saved, bool restoring) {
    const int cells = host->options.config.cells;
    for (tq_side side = TQ_KEYS; side <= last_side(host); side++) {
        tq_half *rows = saved->rows[side];
        for (int first = 0, end = 0; first < cells; first = end + 1) {
            for (end = first; end < cells && (host->members[end] >> sequence & 1);) {
                end++;
            }
            if (end > first) {
                assert_ok(restoring ? tq_cache_import(host->cache, side, first, end - first, rows)
                                    : tq_cache_export(host->cache, side, first, end - first, rows));
            }
            rows += (size_t)(end - first) * row_size(host, side);
        }
    }
}

saved_sequence rig_save(rig *host, int sequence) {
    const size_t cells = (size_t)host->options.config.cells;
    saved_sequence saved = {.next_position = host->next_position[sequence],
                            .positions = fresh(nullptr, cells, sizeof(int))};
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        const size_t size = row_size(host, side);
        saved.exact[side] = fresh(nullptr, cells * size, sizeof(float));
        saved.rows[side] = fresh(nullptr, cells * size, sizeof(tq_half));
        saved.count = 0;
        for (int cell = 0; cell < (int)cells; cell++) {
            if (host->members[cell] >> sequence & 1) {
                memcpy(saved.exact[side] + (size_t)saved.count * size, exact_row(host, side, cell),
                       size * sizeof(float));
                saved.positions[saved.count++] = host->positions[cell];
            }
        }
    }
    transfer(host, sequence, &saved, false);
    return saved;
}

void rig_restore(rig *host, int sequence, const saved_sequence *saved, int first_cell) {
    rig_remove(host, sequence, INT32_MIN, INT32_MAX);
    for (int i = 0, cell = first_cell; i < saved->count; i++) {
        cell = rig_free_cell(host, sequence, cell);
        host->members[cell] = only(sequence);
        host->positions[cell] = saved->positions[i];
        for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
            const size_t size = row_size(host, side);
            memcpy(exact_row(host, side, cell), saved->exact[side] + (size_t)i * size, size * sizeof(float));
        }
    }
    host->next_position[sequence] = saved->next_position;
    transfer(host, sequence, saved, true);
}

void saved_as_stock(const rig *host, saved_sequence *saved) {
    for (tq_side side = TQ_KEYS; side <= TQ_VALUES; side++) {
        for (size_t i = 0; i < (size_t)saved->count * row_size(host, side); i++) {
            saved->rows[side][i] = tq_float_to_half(saved->exact[side][i]);
        }
    }
}

void saved_free(saved_sequence *saved) {
    void *const arrays[] = {saved->positions, saved->exact[0], saved->exact[1], saved->rows[0], saved->rows[1]};
    for (int i = 0; i < COUNT(arrays); i++) {
        free(arrays[i]);
    }
    *saved = (saved_sequence){};
}
