// Asks the GPU what policy needs to know of a step's queries and of the window's rows. The mask says what that will be,
// so the questions go out with the step, and the answers are there when policy finishes it. A run that was not foreseen
// costs a wait, and gets the same answer.
#include "cache/fit.h"
#include "cache/mask.h"
#include "cache/row_rules.h"
#include "cache/sinks.h"
#include "cache/statistics.h"
#include "gpu/mirror.h"

static size_t run_floats(const tq_cache *cache) {
    return (size_t)cache->layout.heads * (size_t)tq_gpu_measured_floats(cache->layout.keys.size);
}

static size_t answer_bytes(const tq_cache *cache) {
    const tq_answers *answers = &cache->mirror->answers;
    return (answers->rating_floats + (size_t)answers->run_count * run_floats(cache)) * sizeof(float);
}

// Both arrays only grow, but one that fails to is gone.
static bool fit_answers(const tq_cache *cache, size_t bytes) {
    tq_mirror *mirror = cache->mirror;
    return tq_gpu_fit(mirror->gpu, &mirror->gpu->answers, bytes) &&
           tq_gpu_fit_pinned(mirror->gpu, &mirror->answers.floats, bytes);
}

bool tq_gpu_reserve_answers(const tq_cache *cache) {
    const size_t runs = 2 + TQ_USUAL_BATCH / (size_t)cache->layout.frame_length;
    const size_t floats = (size_t)TQ_RATING_HEADS * (TQ_USUAL_BATCH + TQ_TILE) + runs * run_floats(cache);
    return fit_answers(cache, floats * sizeof(float)) && tq_gpu_fit_list(&cache->mirror->answers.runs, sizeof(tq_run));
}

void tq_gpu_start_energies(const tq_cache *cache, int entry, int parent) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_gpu_place to = tq_mirror_place(cache, TQ_REGION_ENERGIES, entry);
    const size_t bytes = tq_mirror_place(cache, TQ_REGION_ENERGIES, entry + 1).offset - to.offset;
    tq_gpu_enter(gpu);
    if (parent == TQ_NONE) {
        tq_gpu_zero(gpu, to, bytes);
    } else if (parent != entry) {
        tq_gpu_copy(gpu, to, tq_mirror_place(cache, TQ_REGION_ENERGIES, parent), bytes);
    }
    tq_gpu_leave(gpu);
}

// ---- Questions. While those of one kind are listed, a lineage's mark is the number of its own, or TQ_NONE ----

static void clear_marks(const tq_cache *cache) {
    for (int lineage = 0; lineage < cache->lineage_end; lineage++) {
        cache->lineages[lineage].mark = TQ_NONE;
    }
}

// Gives each question room for as many items as it counts, and sets its count to 0. Returns the questions, or nullptr
// if there is no memory.
static tq_gpu_question *add_item_lists(tq_gpu *gpu, uint32_t list, int count, size_t item_bytes) {
    for (int i = 0; i < count; i++) {
        uint32_t items = 0;
        if (!tq_gpu_add_list(gpu, (size_t)((tq_gpu_question *)tq_gpu_list_at(gpu, list))[i].count * item_bytes,
                             &items)) {
            return nullptr;
        }
        tq_gpu_question *question = (tq_gpu_question *)tq_gpu_list_at(gpu, list) + i;
        question->items = items;
        question->count = 0;
    }
    return tq_gpu_list_at(gpu, list);
}

// Each sample takes a share of the mean, and so shrinks those of the samples before it.
static void weigh_samples(const tq_gpu *gpu, tq_gpu_question *question) {
    tq_gpu_sample *samples = tq_gpu_list_at(gpu, question->items);
    question->kept = 1;
    for (int i = question->count - 1; i >= 0; i--) {
        const float share = samples[i].weight;
        samples[i].weight = share * question->kept;
        question->kept *= 1 - share;
    }
}

// Returns the count of questions.
static int list_energies(tq_cache *cache, const tq_sample *samples, int sample_count, uint32_t *list) {
    tq_gpu *gpu = cache->mirror->gpu;
    int count = 0;
    tq_gpu_question *questions =
        tq_gpu_add_list(gpu, (size_t)TQ_MIN(sample_count, cache->lineage_end) * sizeof *questions, list);
    if (!questions) {
        return 0;
    }
    clear_marks(cache);
    for (int i = 0; i < sample_count; i++) {
        tq_lineage *lineage = &cache->lineages[samples[i].lineage];
        if (lineage->mark == TQ_NONE) {
            lineage->mark = count;
            questions[count++] = (tq_gpu_question){.subject = lineage->statistics};
        }
        questions[lineage->mark].count++;
    }
    questions = add_item_lists(gpu, *list, count, sizeof(tq_gpu_sample));
    if (!questions) {
        return 0;
    }
    for (const tq_sample *sample = samples; sample < samples + sample_count; sample++) {
        tq_gpu_question *question = &questions[cache->lineages[sample->lineage].mark];
        ((tq_gpu_sample *)tq_gpu_list_at(gpu, question->items))[question->count++] = (tq_gpu_sample){
            (uint16_t)sample->slice, (uint16_t)sample->token, tq_statistics_count_query(cache, *sample)};
    }
    for (int i = 0; i < count; i++) {
        weigh_samples(gpu, &questions[i]);
    }
    return count;
}

// The number of the question that rates a slot, or TQ_NONE.
static int rating_question_of(const tq_cache *cache, int slot) {
    const tq_slot *entry = &cache->slots[slot];
    return tq_slot_is_rated(entry) && entry->lineage != TQ_NONE ? cache->lineages[entry->lineage].mark : TQ_NONE;
}

// One question for each sample. Returns the floats that the answers take.
static size_t list_ratings(const tq_cache *cache, int tokens, const tq_sample *samples, int count, uint32_t *list) {
    tq_gpu *gpu = cache->mirror->gpu;
    tq_gpu_question *questions = tq_gpu_add_list(gpu, (size_t)count * sizeof *questions, list);
    if (!questions) {
        return 0;
    }
    clear_marks(cache);
    for (int i = 0; i < count; i++) {
        cache->lineages[samples[i].lineage].mark = i;
        questions[i] = (tq_gpu_question){.subject = samples[i].slice * tokens + samples[i].token};
    }
    for (int slot = 0; slot < cache->slot_count; slot++) {
        if (rating_question_of(cache, slot) != TQ_NONE) {
            questions[rating_question_of(cache, slot)].count++;
        }
    }
    size_t floats = TQ_RATING_HEADS;
    for (int i = 0; i < count; i++) {
        questions[i].answer = (uint32_t)floats;
        floats += (size_t)questions[i].count * TQ_RATING_HEADS;
    }
    questions = add_item_lists(gpu, *list, count, sizeof(int32_t));
    for (int slot = 0; questions && slot < cache->slot_count; slot++) {
        if (rating_question_of(cache, slot) != TQ_NONE) {
            tq_gpu_question *question = &questions[rating_question_of(cache, slot)];
            cache->mirror->slots[slot].ratings = question->answer + (uint32_t)question->count * TQ_RATING_HEADS;
            ((int32_t *)tq_gpu_list_at(gpu, question->items))[question->count++] = slot;
        }
    }
    return floats;
}

static bool has_due_slot(const tq_cache *cache, const tq_run *run) {
    for (int i = 0; i < run->count; i++) {
        if (cache->slots[run->slots[i]].due) {
            return true;
        }
    }
    return false;
}

// The runs that a lineage's due slots need, unless the review of its sinks makes others due.
static void foresee_runs(const tq_cache *cache, int lineage) {
    tq_answers *answers = &cache->mirror->answers;
    int slot = cache->oldest;
    while (slot != TQ_NONE && tq_gpu_fit_list(&answers->runs, (size_t)(answers->run_count + 1) * sizeof(tq_run))) {
        tq_run *run = (tq_run *)answers->runs.data + answers->run_count;
        slot = tq_gather_run(cache, lineage, slot, run);
        if (!has_due_slot(cache, run)) {
            return;
        }
        answers->run_count++;
    }
}

static void list_runs(const tq_cache *cache, tq_questions *questions) {
    tq_gpu *gpu = cache->mirror->gpu;
    const tq_answers *answers = &cache->mirror->answers;
    questions->runs.count = answers->run_count;
    if (!tq_gpu_add_list(gpu, (size_t)answers->run_count * sizeof(tq_gpu_question), &questions->runs.list)) {
        return;
    }
    for (int i = 0; i < answers->run_count; i++) {
        const tq_run *run = (const tq_run *)answers->runs.data + i;
        tq_gpu_question question = {.subject = tq_run_statistics(cache, run),
                                    .count = run->count,
                                    .answer = (uint32_t)(answers->rating_floats + (size_t)i * run_floats(cache))};
        int32_t *slots = tq_gpu_add_list(gpu, (size_t)run->count * sizeof *slots, &question.items);
        if (slots) {
            memcpy(slots, run->slots, (size_t)run->count * sizeof *slots);
            ((tq_gpu_question *)tq_gpu_list_at(gpu, questions->runs.list))[i] = question;
        }
    }
}

void tq_gpu_forget_questions(const tq_cache *cache) {
    cache->mirror->answers.rating_floats = 0;
    cache->mirror->answers.run_count = 0;
}

tq_questions tq_gpu_list_questions(tq_cache *cache, const tq_attention *attention) {
    tq_answers *answers = &cache->mirror->answers;
    tq_questions questions = {};
    int counted = 0;
    while (counted < cache->sample_count && cache->samples[counted].stands_for > 0) {
        counted++;
    }
    questions.energies.count = list_energies(cache, cache->samples, counted, &questions.energies.list);
    tq_gpu_forget_questions(cache);
    if (!cache->seals) {
        return questions;
    }
    questions.ratings.count = cache->sample_count - counted;
    if (attention && questions.ratings.count > 0) {
        answers->rating_floats = list_ratings(cache, attention->mask->source.tokens, cache->samples + counted,
                                              questions.ratings.count, &questions.ratings.list);
    }
    for (int lineage = 0; tq_has_frames(&cache->layout) && lineage < cache->lineage_end; lineage++) {
        if (cache->lineages[lineage].to_seal > 0) {
            foresee_runs(cache, lineage);
        }
    }
    list_runs(cache, &questions);
    if (!fit_answers(cache, answer_bytes(cache))) {
        cache->mirror->gpu->lists_lack_memory = true;
    }
    return questions;
}

void tq_gpu_ask_about_queries(const tq_cache *cache, const tq_questions *questions, tq_gpu_launch launch) {
    tq_gpu *gpu = cache->mirror->gpu;
    launch.arguments.number = 0;
    launch.arguments.list = questions->energies.list;
    tq_gpu_run(gpu, &launch, TQ_KERNEL_finish, (size_t)questions->energies.count * (size_t)cache->layout.heads, 0);
    launch.arguments.list = questions->ratings.list;
    tq_gpu_bind(&launch, TQ_INPUTS, (tq_gpu_place){gpu->answers.memory, 0});
    tq_gpu_run(gpu, &launch, TQ_KERNEL_rate,
               (size_t)questions->ratings.count * (size_t)tq_rating_heads(launch.arguments.attention.heads),
               (size_t)cache->layout.shared + (size_t)cache->layout.keys.size);
}

void tq_gpu_ask_about_rows(const tq_cache *cache, const tq_questions *questions, tq_gpu_launch launch) {
    tq_mirror *mirror = cache->mirror;
    const tq_gpu_place place = {mirror->gpu->answers.memory, 0};
    launch.arguments.list = questions->runs.list;
    tq_gpu_bind(&launch, TQ_INPUTS, place);
    tq_gpu_run(mirror->gpu, &launch, TQ_KERNEL_measure, (size_t)questions->runs.count * (size_t)cache->layout.heads,
               1 + 2 * TQ_LONGEST_RUN + (size_t)cache->layout.keys.size);
    tq_gpu_download(mirror->gpu, mirror->answers.floats.data, place, answer_bytes(cache));
    mirror->answers.asked_at = mirror->gpu->waits;
}

void tq_gpu_observe(tq_cache *cache, const tq_attention *attention) {
    tq_gpu *gpu = cache->mirror->gpu;
    tq_gpu_launch launch;
    tq_gpu_forget_questions(cache);
    if (tq_mirror_begin(cache, &launch) &&
        (!attention || tq_mirror_check(cache, tq_gpu_stage_queries(cache, attention, &launch)))) {
        const tq_questions questions = tq_gpu_list_questions(cache, attention);
        if (attention) {
            launch.arguments.attention = tq_gpu_describe_queries(attention);
        }
        if (tq_mirror_check(cache, tq_gpu_send_lists(gpu, &launch))) {
            tq_gpu_ask_about_queries(cache, &questions, launch);
            tq_gpu_ask_about_rows(cache, &questions, launch);
        } else {
            tq_gpu_forget_questions(cache);
        }
    }
    tq_gpu_leave(gpu);
}

// ---- Answers ----

// One wait serves all the caches of a GPU. Returns nullptr if it has failed.
static const float *await_answers(const tq_mirror *mirror) {
    if (mirror->gpu->waits <= mirror->answers.asked_at) {
        tq_gpu_enter(mirror->gpu);
        tq_gpu_wait(mirror->gpu);
        tq_gpu_leave(mirror->gpu);
    }
    return mirror->gpu->failed ? nullptr : (const float *)mirror->answers.floats.data;
}

const float *tq_gpu_rating_scores(const tq_cache *cache, int slot) {
    const tq_mirror *mirror = cache->mirror;
    if (slot != TQ_NONE) {
        return (const float *)mirror->answers.floats.data + mirror->slots[slot].ratings;
    }
    return mirror->answers.rating_floats > 0 ? await_answers(mirror) : nullptr;
}

// The run's number among those that the GPU has been asked about, or TQ_NONE.
static int find_run(const tq_mirror *mirror, const tq_run *run) {
    for (int i = 0; !mirror->has_unsent_rows && i < mirror->answers.run_count; i++) {
        const tq_run *asked = (const tq_run *)mirror->answers.runs.data + i;
        if (asked->count == run->count &&
            memcmp(asked->slots, run->slots, (size_t)run->count * sizeof *run->slots) == 0) {
            return i;
        }
    }
    return TQ_NONE;
}

static void ask_about_run(const tq_cache *cache, const tq_run *run) {
    tq_mirror *mirror = cache->mirror;
    tq_gpu_launch launch;
    if (tq_mirror_begin(cache, &launch) && tq_mirror_require(cache, tq_gpu_reserve_answers(cache))) {
        tq_questions questions = {};
        tq_gpu_forget_questions(cache);
        *(tq_run *)mirror->answers.runs.data = *run;
        mirror->answers.run_count = 1;
        list_runs(cache, &questions);
        if (tq_mirror_require(cache, tq_gpu_send_lists(mirror->gpu, &launch))) {
            tq_gpu_ask_about_rows(cache, &questions, launch);
        }
    }
    tq_gpu_leave(mirror->gpu);
}

tq_measured_keys tq_gpu_measure(const tq_cache *cache, const tq_run *run, int head) {
    static const float nothing[TQ_MEASURED_ARRAYS * TQ_MAX_HEAD_SIZE + 1];
    const size_t size = (size_t)cache->layout.keys.size;
    int number = find_run(cache->mirror, run);
    if (number == TQ_NONE) {
        ask_about_run(cache, run);
        number = 0;
    }
    const float *found = await_answers(cache->mirror);
    if (found) {
        found += cache->mirror->answers.rating_floats + (size_t)number * run_floats(cache) +
                 (size_t)head * (size_t)tq_gpu_measured_floats((int)size);
    } else {
        found = nothing; // policy goes on to the end of its call, which then reports the failure
    }
    return (tq_measured_keys){
        .usual_keys = (int)fminf(found[TQ_MEASURED_ARRAYS * size], TQ_LONGEST_RUN),
        .mean = found + TQ_MEASURED_MEAN * size,
        .variance = found + TQ_MEASURED_VARIANCE * size,
        .query_energy = found + TQ_MEASURED_ENERGY * size,
        .bounds = (const tq_half *)(found + TQ_MEASURED_BOUNDS * size),
    };
}
