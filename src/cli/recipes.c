#include "cli/recipes.h"

#include "system/os.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TYPE_TQ4_1S = TQ_WRITTEN_ID + TQ4_1S, LONGEST_PATTERN = 1000 };

// Attention is TQ4_1S in all of them, and whatever they do not name is Q8_0.
struct mixture {
    const char *names;
    int edge_layers; // at each end, which stay Q8_0
    tensor_type gate_and_up;
    tensor_type down;
};

static const struct mixture mixtures[] = {
    {"configi config1", 2, TYPE_TQ4_1S, TYPE_Q4_K},
    {"hybrid", 2, TYPE_Q4_K, TYPE_Q4_K},
    {"premium", 4, TYPE_Q5_K, TYPE_Q6_K},
};

// Parts of the names of matrices that keep their type: they are small and sensitive, or are not used in products.
static const char KEPT[] =
    "_norm.weight ffn_gate_inp.weight ffn_gate_tid2eid ffn_router_ engram_gate altup laurel per_layer_model_proj "
    "position_embd pos_embd token_types stream_embd ffn_exp_embd conv _clip.weight _res_query attn_rel_b .rel_pos "
    ".loop_ "
    "mudd_ depth_mem_ attn_pass_lora attn_ve_gate hc_ indexer.k_proj indexer.q_proj indexer.proj indexer_compressor_ "
    "time_mix_first time_mix_w0 time_mix_w1 time_mix_w2 time_mix_v0 time_mix_v1 time_mix_v2 time_mix_a0 time_mix_a1 "
    "time_mix_a2 time_mix_g1 time_mix_g2 time_mix_decay_w time_mix_lerp_fused sam.neck. sam.net_ .patch_embd "
    ".patch_merger a.gen.wav.quant. a.rvq.codebook mm.a.code_embd";

void choose_recipe(recipe *to, const char *name) {
    const char *plain = join(split(join(split(join(split(lower_case(name), '-'), ""), '_'), ""), ' '), "");
    for (size_t i = 0; i < sizeof mixtures / sizeof *mixtures; i++) {
        to->mixture = is_one_of(plain, mixtures[i].names) ? &mixtures[i] : to->mixture;
    }
    // llama-quantize also takes a type's number.
    const char *type = to->mixture               ? "q8_0"
                       : strcmp(name, "43") == 0 ? "tq3_1s"
                       : strcmp(name, "44") == 0 ? "tq4_1s"
                                                 : name;
    to->base = parse_tensor_type("TYPE, unless it is config-i, hybrid or premium,", type);
}

// llama-quantize's patterns are ECMAScript. POSIX lacks only two forms that are of use in tensor names.
static char *as_posix(const char *pattern) {
    char *result = allocate(3 * strlen(pattern) + 1, 1);
    for (char *end = result; *pattern;) {
        const bool digit = strncmp(pattern, "\\d", 2) == 0;
        const bool group = strncmp(pattern, "(?:", 3) == 0;
        end += digit ? snprintf(end, 6, "[0-9]") : snprintf(end, 2, "%c", *pattern);
        pattern += digit ? 2 : group ? 3 : 1;
    }
    return result;
}

void add_override(recipe *to, const char *text) {
    const char *equals = strrchr(text, '=');
    if (!equals || equals == text || equals - text > LONGEST_PATTERN) {
        refuse("a tensor type is PATTERN=TYPE, as in attn_q=tq4_1s, not %s", quoted(text));
    }
    to->overrides = reallocate(to->overrides, to->override_count + 1, sizeof *to->overrides);
    type_override *added = &to->overrides[to->override_count++];
    added->type = parse_tensor_type("a tensor's type", trimmed(equals + 1, strlen(equals + 1)));
    const char *pattern = trimmed(text, (size_t)(equals - text));
    added->pattern = os_pattern(as_posix(pattern));
    if (!added->pattern) {
        refuse("%s is not " OS_PATTERN_KIND, quoted(pattern));
    }
}

static bool contains_any(const char *name, list parts) {
    bool found = false;
    for (int i = 0; i < parts.count; i++) {
        found |= strstr(name, parts.items[i]) != nullptr;
    }
    return found;
}

static tensor_type type_in_mixture(const struct mixture *mix, const model *source, const char *name) {
    const long layer = strncmp(name, "blk.", 4) == 0 ? strtol(name + 4, nullptr, 10) : -1;
    const uint64_t layers = gguf_model_number(&source->header, "block_count", 0);
    if (layer < mix->edge_layers || (uint64_t)layer + (uint64_t)mix->edge_layers >= layers) {
        return TYPE_Q8_0;
    }
    const bool widens = strstr(name, ".ffn_gate") || strstr(name, ".ffn_up");
    return strstr(name, ".attn_")      ? TYPE_TQ4_1S
           : widens                    ? mix->gate_and_up
           : strstr(name, ".ffn_down") ? mix->down
                                       : TYPE_Q8_0;
}

static tensor_type usual_type(const recipe *rules, const model *source, const gguf_tensor *tensor, bool is_output) {
    if (rules->mixture) {
        return type_in_mixture(rules->mixture, source, tensor->name);
    }
    if (is_output && rules->base != TYPE_Q8_0) {
        return gguf_equals(gguf_string(&source->header, "general.architecture"), "falcon") ? TYPE_Q8_0 : TYPE_Q6_K;
    }
    const char *name = tensor->name;
    const bool feeds_cache =
        strstr(name, "attn_k.") || strstr(name, "attn_v.") || strstr(name, "attn_qkv.") || strstr(name, "attn_kv_b.");
    return feeds_cache && gguf_model_number(&source->header, "expert_count", 0) == 8 ? TYPE_Q8_0 : rules->base;
}

static tensor_type wanted_type(const recipe *rules, const model *source, const gguf_tensor *tensor, bool is_output) {
    if (rules->embedding_type != NO_TYPE && is_one_of(tensor->name, "token_embd.weight per_layer_token_embd.weight")) {
        return rules->embedding_type;
    }
    if (rules->output_type != NO_TYPE && is_output) {
        return rules->output_type;
    }
    for (size_t i = 0; !rules->pure && i < rules->override_count; i++) {
        if (rules->overrides[i].type != rules->base && os_matches(rules->overrides[i].pattern, tensor->name)) {
            return rules->overrides[i].type;
        }
    }
    return rules->pure || !is_quantized(rules->base) ? rules->base : usual_type(rules, source, tensor, is_output);
}

void apply_recipe(const recipe *rules, const model *source, tensor_type *types) {
    const list kept = split(KEPT, ' ');
    const char *output = "token_embd.weight";
    for (size_t i = 0; i < source->tensor_count; i++) {
        output = strcmp(source->tensors[i].header->name, "output.weight") == 0 ? "output.weight" : output;
    }
    for (size_t i = 0; i < source->tensor_count; i++) {
        const gguf_tensor *tensor = source->tensors[i].header;
        const size_t length = strlen(tensor->name);
        const bool is_weight = length >= 6 && strcmp(tensor->name + length - 6, "weight") == 0;
        const bool left = rules->leave_output && strcmp(tensor->name, "output.weight") == 0;
        types[i] = source->tensors[i].type;
        if (is_weight && !left && rows_of(tensor) > 1 && can_decode(types[i]) && !contains_any(tensor->name, kept)) {
            types[i] = type_for_rows(wanted_type(rules, source, tensor, strcmp(tensor->name, output) == 0), tensor);
        }
    }
}
