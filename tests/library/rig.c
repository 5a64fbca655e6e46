#include "rig.h"

#include <pthread.h>
#include <stdlib.h>

float gaussian(uint64_t seed) {
    const uint64_t bits = tq_mix(tq_mix(seed));
    const float radius = sqrtf(-2 * logf(((float)(bits >> 40) + 1) / 0x1p24F));
    return radius * cosf((float)(bits & 0xFFFFFF) * (2 * (float)M_PI / 0x1p24F));
}

const tq_engine *engine_at(int index) {
    return tq_engine_name(index) ? tq_engine_find(tq_engine_name(index)) : nullptr;
}

void *fresh(void *old, size_t count, size_t size) {
    free(old);
    void *made = calloc(count + 1, size);
    if (!made) {
        abort();
    }
    return made;
}

static int query_heads(const rig *host) {
    return host->options.config.heads * host->options.gqa;
}

static int count_of(rig_set sequences) {
    return __builtin_popcountll((uint64_t)sequences) + __builtin_popcountll((uint64_t)(sequences >> 64));
}

static int or_default(int value, int fallback) {
    return value ? value : fallback;
}

rig *rig_create(rig_options options) {
    tq_config *config = &options.config;
    config->cells = or_default(config->cells, 1024);
    config->heads = or_default(config->heads, 2);
    config->key_size = or_default(config->key_size, 64);
    config->value_size = or_default(config->value_size, config->key_size);
    config->rope.offset = config->values_in_keys ? config->value_size : 0;
    config->rope.size = or_default(config->rope.size, config->key_size - config->rope.offset);
    config->engine = config->engine ? config->engine : getenv("TEST_ENGINE");
    options.direct |= getenv("TEST_DIRECT") != nullptr;
    options.gqa = or_default(options.gqa, 2);
    options.sequences = or_default(options.sequences, TQ_USUAL_SEQUENCES);
    options.streams = or_default(options.streams, 1);
    options.workers = or_default(options.workers, 1);

    rig *host = fresh(nullptr, 1, sizeof *host);
    host->options = options;
    assert_ok(tq_cache_create_for(config, options.sequences, &host->cache));
    assert_ok(tq_workspace_create(RIG_WORKERS, &host->workspace));
    assert_ok(tq_mask_create(&host->mask));
    host->members = fresh(nullptr, (size_t)config->cells, sizeof *host->members);
    host->positions = fresh(nullptr, (size_t)config->cells, sizeof *host->positions);
    host->keys = fresh(nullptr, (size_t)config->cells * row_size(host, TQ_KEYS), sizeof(float));
    host->values = fresh(nullptr, (size_t)config->cells * row_size(host, TQ_VALUES), sizeof(float));
    const int pairs = config->rope.size / 2;
    for (int pair = 0; pair < pairs; pair++) {
        host->frequencies[pair] = pair + 1 == pairs || options.still_keys ? 0 : powf(1e5F, -(float)pair / (float)pairs);
    }
    for (int head = 0; head < query_heads(host); head++) {
        host->sinks[head] = 6 + gaussian((uint64_t)head);
    }
    for (int sequence = 0; sequence < RIG_SEQUENCES; sequence++) {
        host->key_factor[sequence] = host->value_factor[sequence] = host->key_spread[sequence] = 1;
    }
    return host;
}

void rig_destroy(rig *host) {
    check_bookkeeping(host->cache);
    tq_cache_destroy(host->cache);
    tq_workspace_destroy(host->workspace);
    tq_mask_destroy(host->mask);
    void *const arrays[] = {host->members,
                            host->positions,
                            host->keys,
                            host->values,
                            host->queries,
                            host->output,
                            host->mask_cells,
                            host->token_sequences,
                            host->token_positions,
                            host->mask_values,
                            host};
    for (int i = 0; i < COUNT(arrays); i++) {
        free(arrays[i]);
    }
}

void rig_restart(rig *host) {
    check_bookkeeping(host->cache);
    tq_cache_destroy(host->cache);
    assert_ok(tq_cache_create_for(&host->options.config, host->options.sequences, &host->cache));
    memset(host->members, 0, (size_t)host->options.config.cells * sizeof *host->members);
    memset(host->next_position, 0, sizeof host->next_position);
}

// ---- Rows ----

// Written apart from the library's, so that a wrong sign there would show.
void rig_turn(const rig *host, int distance, float *row, int heads) {
    const tq_config *config = &host->options.config;
    const int pairs = config->rope.size / 2;
    for (int pair = 0; pair < pairs; pair++) {
        const double cosine = cos((double)distance * host->frequencies[pair]);
        const double sine = sin((double)distance * host->frequencies[pair]);
        for (int head = 0; head < heads; head++) {
            float *x = row + head * config->key_size + config->rope.offset + (config->rope.halves ? pair : 2 * pair);
            float *y = x + (config->rope.halves ? pairs : 1);
            const float turned = (float)(*x * cosine - *y * sine);
            *y = (float)(*x * sine + *y * cosine);
            *x = turned;
        }
    }
}

static void make_turned_row(const rig *host, bool is_key, int sequence, int position, float *row) {
    const rig_options *options = &host->options;
    const tq_rope rope = options->config.rope;
    const int size = options->config.key_size;
    const int heads = is_key ? options->config.heads : query_heads(host);
    const uint64_t token = tq_mix((uint64_t)sequence << 40 | (uint64_t)position << 1 | is_key) ^ host->text[sequence];
    for (int i = 0; i < heads * size; i++) {
        const int channel = i % size - rope.offset;
        const bool turns = channel >= 0 && channel < rope.size;
        const int pair = !turns ? size + channel : rope.halves ? channel % (rope.size / 2) : channel / 2;
        const int head = is_key ? i / size : i / size / options->gqa;
        const uint64_t traits = tq_mix((uint64_t)host->style[sequence] << 32 | (uint64_t)head << 16 | (uint64_t)pair);
        const float spread = channel < 0 ? 1 : exp2f(0.6F * gaussian(traits));
        const float gain = turns && pair % 11 == 3 && options->outlier_gain > 0 ? options->outlier_gain : 1;
        const float mean = is_key && channel >= 0 ? gaussian(traits + (uint64_t)i) : 0;
        row[i] = (gaussian(token + (uint64_t)i) * (is_key ? host->key_spread[sequence] : 1) + mean) * spread *
                 (is_key ? gain : 1 / gain);
        const float bias = is_key ? options->key_bias + host->key_lift[sequence] : options->query_bias;
        row[i] += turns && pair + 1 == rope.size / 2 ? bias : 0;
        row[i] *= is_key ? host->key_factor[sequence] : 1;
    }
    rig_turn(host, position, row, heads);
}

static void make_rows(rig *host, int sequence, int position, int cell) {
    const tq_config *config = &host->options.config;
    make_turned_row(host, true, sequence, position, exact_row(host, TQ_KEYS, cell));
    const int word = host->period[sequence] > 0 ? position % host->period[sequence] : position;
    const uint64_t token = tq_mix(~((uint64_t)sequence << 40 | (uint64_t)word)) ^ host->text[sequence];
    for (int i = 0; i < config->heads * config->value_size; i++) {
        const float in_key = exact_row(
            host, TQ_KEYS, cell)[i / config->value_size * config->key_size + i % config->value_size % config->key_size];
        const float own = gaussian(token + (uint64_t)i) * (i % 7 ? 1.0F : 3.0F) * host->value_factor[sequence];
        exact_row(host, TQ_VALUES, cell)[i] = config->values_in_keys ? in_key : own;
    }
}

// ---- Steps ----

typedef struct {
    rig *host;
    tq_worker worker;
    tq_status (*work)(rig *host, tq_worker worker);
    tq_status status;
    pthread_t thread;
} job;

static void *run_job(void *data) {
    job *self = data;
    self->status = self->work(self->host, self->worker);
    return nullptr;
}

static void on_workers(rig *host, tq_status (*work)(rig *host, tq_worker worker)) {
    job jobs[RIG_WORKERS];
    const int count = host->options.workers;
    const bool threads = host->options.threads;
    for (int i = 0; i < count; i++) {
        jobs[i] = (job){.host = host, .worker = {host->workspace, i, count}, .work = work};
        if (threads ? pthread_create(&jobs[i].thread, nullptr, run_job, &jobs[i]) != 0 : run_job(&jobs[i]) != nullptr) {
            abort();
        }
    }
    for (int i = 0; i < count; i++) {
        if (threads) {
            pthread_join(jobs[i].thread, nullptr);
        }
        assert_ok(jobs[i].status);
    }
}

static tq_status load_mask(rig *host, tq_worker worker) {
    tq_mask_load(host->mask, worker);
    return TQ_OK;
}

static tq_status attend(rig *host, tq_worker worker) {
    return tq_attend(host->cache, &host->attention, worker);
}

static tq_status seal(rig *host, tq_worker worker) {
    return tq_cache_seal(host->cache, worker);
}

void rig_attend(rig *host) {
    on_workers(host, attend);
}

static float mask_value(const rig *host, int token, int cell) {
    const int distance = host->token_positions[token] - host->positions[cell];
    const bool seen = (host->members[cell] >> host->token_sequences[token] & 1) &&
                      (distance >= 0 || host->options.non_causal) &&
                      (host->options.sliding_window == 0 || distance < host->options.sliding_window);
    return !seen ? -INFINITY : host->options.alibi_bias > 0 ? -(float)abs(distance) : 0;
}

// A slice for each sequence, over its stream's cells.
static void build_stream_mask(rig *host, rig_set sequences) {
    const int columns = stream_cells(host);
    const int tokens = host->tokens / count_of(sequences);
    host->mask_values = fresh(host->mask_values, (size_t)columns * (size_t)host->tokens, sizeof *host->mask_values);
    for (int i = 0; i < host->tokens * columns; i++) {
        const int cell = first_cell_of(host, host->token_sequences[i / columns]) + i % columns;
        host->mask_values[i] = tq_float_to_half(mask_value(host, i / columns, cell));
    }
    const tq_mask_source source = {.slices = count_of(sequences),
                                   .tokens = tokens,
                                   .columns = columns,
                                   .values = host->mask_values,
                                   .token_stride = (size_t)columns,
                                   .slice_stride = (size_t)columns * (size_t)tokens,
                                   .first_cell = first_cell_of(host, host->token_sequences[0]),
                                   .slice_cells = columns};
    assert_ok(tq_mask_begin(host->mask, &source));
    on_workers(host, load_mask);
}

static void build_mask(rig *host, rig_set sequences) {
    const int cells = host->options.config.cells;
    int listed = 0;
    host->mask_cells = fresh(host->mask_cells, (size_t)cells, sizeof *host->mask_cells);
    host->mask_values = fresh(host->mask_values, (size_t)cells * (size_t)host->tokens, sizeof *host->mask_values);
    memset(host->mask_cells, -1, (size_t)cells * sizeof *host->mask_cells);
    for (int cell = 0; cell < cells; cell++) {
        if (!host->options.cell_lists || (host->members[cell] & sequences)) {
            for (int token = 0; token < host->tokens; token++) {
                host->mask_values[(size_t)token * (size_t)cells + (size_t)listed] =
                    tq_float_to_half(mask_value(host, token, cell));
            }
            host->mask_cells[listed++] = cell;
        }
    }
    const tq_mask_source source = {.slices = 1,
                                   .tokens = host->tokens,
                                   .columns = cells,
                                   .values = host->mask_values,
                                   .token_stride = (size_t)cells,
                                   .cells = host->options.cell_lists ? host->mask_cells : nullptr};
    assert_ok(tq_mask_begin(host->mask, &source));
    on_workers(host, load_mask);
}

static void start_batch(rig *host, int tokens) {
    host->tokens = tokens;
    host->token_sequences = fresh(host->token_sequences, (size_t)tokens, sizeof(int));
    host->token_positions = fresh(host->token_positions, (size_t)tokens, sizeof(int));
    host->output = fresh(host->output, rig_output_size(host), sizeof(float));
}

static void prepare_attention(rig *host, rig_set sequences) {
    const rig_options *options = &host->options;
    const size_t token_size = row_size(host, TQ_KEYS) * (size_t)options->gqa;
    host->queries = fresh(host->queries, (size_t)host->tokens * token_size, sizeof(float));
    for (int token = 0; token < host->tokens; token++) {
        make_turned_row(host, false, host->token_sequences[token], host->token_positions[token],
                        host->queries + (size_t)token * token_size);
    }
    (options->streams > 1 ? build_stream_mask : build_mask)(host, sequences);
    host->attention = (tq_attention){
        .mask = host->mask,
        .queries = host->queries,
        .heads = query_heads(host),
        .head_stride = (size_t)options->config.key_size,
        .token_stride = token_size,
        .slice_stride = token_size * (size_t)(host->tokens / count_of(sequences)),
        .scale = 0.6F / sqrtf((float)options->config.key_size),
        .softcap = options->softcap,
        .alibi_bias = options->alibi_bias,
        .sinks = options->sinks ? host->sinks : nullptr,
        .output = host->output,
    };
}

int rig_free_cell(const rig *host, int sequence, int from) {
    const int end = first_cell_of(host, sequence) + stream_cells(host);
    for (from = TQ_MAX(from, first_cell_of(host, sequence)); from < end && host->members[from];) {
        from++;
    }
    assert_true(from < end);
    return from;
}

static void step_by_calls(rig *host, const int32_t *cells) {
    assert_ok(tq_cache_claim(host->cache, cells, host->tokens));
    for (int token = 0; token < host->tokens; token++) {
        for (tq_side side = TQ_KEYS; side <= last_side(host); side++) {
            assert_ok(tq_cache_write(host->cache, side, cells[token], exact_row(host, side, cells[token])));
        }
    }
    rig_attend(host);
    assert_ok(tq_cache_observe(host->cache, &host->attention));
    on_workers(host, seal);
}

void rig_step(rig *host, rig_set sequences, int tokens) {
    int order[RIG_SEQUENCES];
    int count = 0;
    for (int sequence = 0; sequence < RIG_SEQUENCES; sequence++) {
        if (sequences >> sequence & 1) {
            order[count++] = sequence;
        }
    }
    start_batch(host, tokens * count);
    int32_t *cells = fresh(nullptr, (size_t)host->tokens, sizeof *cells);
    for (int token = 0; token < host->tokens; token++) {
        const int sequence = order[host->options.streams > 1 ? token / tokens : token % count];
        const int cell = cells[token] = rig_free_cell(host, sequence, token ? cells[token - 1] : 0);
        host->members[cell] = only(sequence);
        host->positions[cell] = host->token_positions[token] = host->next_position[sequence]++;
        host->token_sequences[token] = sequence;
        make_rows(host, sequence, host->positions[cell], cell);
    }
    prepare_attention(host, sequences);
    if (host->options.direct) {
        step_directly(host, cells);
    } else {
        step_by_calls(host, cells);
    }
    free(cells);
}

void rig_fill(rig *host, rig_set sequences, int tokens, int batch) {
    for (; tokens > 0; tokens -= batch) {
        rig_step(host, sequences, TQ_MIN(batch, tokens));
    }
}

void rig_probe(rig *host, int sequence, int tokens) {
    start_batch(host, tokens);
    for (int token = 0; token < tokens; token++) {
        host->token_sequences[token] = sequence;
        host->token_positions[token] = host->next_position[sequence] + token;
    }
    prepare_attention(host, only(sequence));
    rig_attend(host);
}

// ---- The truth ----

size_t rig_output_size(const rig *host) {
    return (size_t)host->tokens * row_size(host, TQ_VALUES) * (size_t)host->options.gqa;
}

float *rig_copy_output(const rig *host) {
    return memcpy(fresh(nullptr, rig_output_size(host), sizeof(float)), host->output,
                  rig_output_size(host) * sizeof(float));
}

static double true_score(const rig *host, int token, int head, int cell) {
    const tq_attention *attention = &host->attention;
    const int size = host->options.config.key_size;
    const float *query =
        host->queries + (size_t)token * attention->token_stride + (size_t)head * attention->head_stride;
    const float *key = exact_row(host, TQ_KEYS, cell) + head / host->options.gqa * size;
    double score = 0;
    for (int i = 0; i < size; i++) {
        score += (double)query[i] * key[i] * attention->scale;
    }
    const int whole = 1 << (int)log2(attention->heads);
    const double first_slope = pow(2, -attention->alibi_bias / (double)whole);
    const double slope = head < whole ? pow(first_slope, head + 1) : pow(sqrt(first_slope), 2 * (head - whole) + 1);
    return (attention->softcap > 0 ? attention->softcap * tanh(score / attention->softcap) : score) +
           slope * mask_value(host, token, cell);
}

static void true_output(const rig *host, int token, int head, double *scores, float *output) {
    const tq_config *config = &host->options.config;
    const double sink = host->options.sinks ? host->sinks[head] : -INFINITY;
    double largest = sink;
    for (int cell = 0; cell < config->cells; cell++) {
        scores[cell] = mask_value(host, token, cell) > -INFINITY ? true_score(host, token, head, cell) : -INFINITY;
        largest = fmax(largest, scores[cell]);
    }
    double total = exp(sink - largest);
    for (int cell = 0; cell < config->cells; cell++) {
        scores[cell] = exp(scores[cell] - largest);
        total += scores[cell];
    }
    for (int cell = 0; cell < config->cells; cell++) {
        const float *value = exact_row(host, TQ_VALUES, cell) + head / host->options.gqa * config->value_size;
        for (int i = 0; scores[cell] > 0 && i < config->value_size; i++) {
            output[i] += (float)(scores[cell] / total) * value[i];
        }
    }
}

double relative_distance(const float *a, const float *reference, size_t size) {
    double error = 0;
    double energy = 0;
    for (size_t i = 0; i < size; i++) {
        error += ((double)a[i] - reference[i]) * ((double)a[i] - reference[i]);
        energy += (double)reference[i] * reference[i];
    }
    return sqrt(error / energy);
}

double rig_error(const rig *host) {
    float *truth = fresh(nullptr, rig_output_size(host), sizeof *truth);
    double *scores = fresh(nullptr, (size_t)host->options.config.cells, sizeof *scores);
    for (int row = 0; row < host->tokens * query_heads(host); row++) {
        true_output(host, row / query_heads(host), row % query_heads(host), scores,
                    truth + row * host->options.config.value_size);
    }
    const double error = relative_distance(host->output, truth, rig_output_size(host));
    free(truth);
    free(scores);
    return error;
}

double rig_probe_error(rig *host, int sequence) {
    rig_probe(host, sequence, TQ_CEIL_DIV(256, query_heads(host)));
    return rig_error(host);
}
