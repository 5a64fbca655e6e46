// The calls of libllama that take structs, in a form that ctypes can use.
#include <llama.h>

#include <stdio.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

static void log_errors(enum ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

// An empty `device` gives stock llama.cpp.
EXPORT struct llama_model *driver_load(const char *path, const char *device) {
    llama_log_set(log_errors, nullptr);
    ggml_backend_dev_t devices[] = {ggml_backend_dev_by_name(device), nullptr};
    struct llama_model_params params = llama_model_default_params();
    params.devices = devices;
    params.n_gpu_layers = -1;
    return *device && !devices[0] ? nullptr : llama_model_load_from_file(path, params);
}

EXPORT struct llama_context *driver_start(struct llama_model *model, int cells, int batch, int sequences, bool unified,
                                          bool flash, int type, int threads) {
    struct llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = (uint32_t)cells;
    params.n_ubatch = (uint32_t)batch;
    params.n_seq_max = (uint32_t)sequences;
    params.kv_unified = unified;
    params.flash_attn_type = flash ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = params.type_v = (enum ggml_type)type;
    params.n_threads = params.n_threads_batch = threads;
    return llama_init_from_model(model, params);
}

// Copies the logits of the last `outputs` tokens.
EXPORT int driver_decode(struct llama_context *context, int count, const int32_t *tokens, const int32_t *positions,
                         const int32_t *sequences, int outputs, float *logits) {
    const size_t vocabulary = (size_t)llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    struct llama_batch_ext *batch = llama_batch_ext_init(context);
    for (int i = 0; i < count; i++) {
        const llama_pos sections[] = {positions[i], positions[i], positions[i], positions[i]}; // for M-RoPE
        const int index = llama_batch_ext_add_token(batch, sequences[i], tokens[i]);
        llama_batch_ext_set_pos(batch, index, sections);
        llama_batch_ext_set_output_logits(batch, index, i >= count - outputs);
    }
    const int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
    for (int i = 0; status == 0 && i < outputs; i++) {
        memcpy(logits + (size_t)i * vocabulary, llama_get_logits_ith(context, count - outputs + i),
               vocabulary * sizeof *logits);
    }
    llama_batch_ext_free(batch);
    return status;
}
