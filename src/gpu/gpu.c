#include "gpu/gpu.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { ALIGNMENT = 64, LIST_ALIGNMENT = 16, LEAST_PINNED_BYTES = 1 << 16 };

#define TQ_KERNEL_NAME(name) "tq_kernel_" #name,
const char *const tq_kernel_names[TQ_KERNELS] = {TQ_GPU_KERNELS(TQ_KERNEL_NAME)};

void tq_gpu_fail(tq_gpu *gpu, const char *format, ...) {
    if (gpu->failed) {
        return;
    }
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(gpu->problem, sizeof gpu->problem, format, arguments);
    va_end(arguments);
    gpu->failed = true;
}

void tq_gpu_enter(tq_gpu *gpu) {
    pthread_mutex_lock(&gpu->lock);
    if (gpu->depth++ == 0) {
        gpu->driver->enter(gpu);
    }
}

void tq_gpu_leave(tq_gpu *gpu) {
    if (--gpu->depth == 0) {
        gpu->driver->leave(gpu);
    }
    pthread_mutex_unlock(&gpu->lock);
}

// Even after a failure, since queued copies may still reach memory that is about to be freed.
void tq_gpu_wait(tq_gpu *gpu) {
    gpu->driver->wait(gpu);
    gpu->waits++;
    gpu->outbox_end = 0;
}

void tq_gpu_release(tq_gpu *gpu, tq_gpu_array *array) {
    if (array->memory) {
        tq_gpu_wait(gpu);
        gpu->driver->release(gpu, array->memory);
        gpu->bytes_held -= array->bytes;
    }
    *array = (tq_gpu_array){};
}

void tq_gpu_release_pinned(tq_gpu *gpu, tq_pinned_array *array) {
    if (array->data) {
        tq_gpu_wait(gpu);
        gpu->driver->release_pinned(gpu, array->data);
    }
    *array = (tq_pinned_array){};
}

// An array that grows once will grow again, so it then takes a quarter more.
bool tq_gpu_fit(tq_gpu *gpu, tq_gpu_array *array, size_t bytes) {
    if (bytes > array->bytes && !gpu->failed) {
        const size_t wanted = array->memory ? bytes + bytes / 4 : bytes;
        tq_gpu_release(gpu, array);
        array->memory = gpu->driver->allocate(gpu, wanted);
        array->bytes = array->memory ? wanted : 0;
        gpu->bytes_held += array->bytes;
        gpu->most_bytes_held = TQ_MAX(gpu->most_bytes_held, gpu->bytes_held);
    }
    return bytes <= array->bytes;
}

bool tq_gpu_fit_exactly(tq_gpu *gpu, tq_gpu_array *array, size_t bytes) {
    if (bytes > array->bytes) {
        tq_gpu_release(gpu, array);
    }
    return tq_gpu_fit(gpu, array, bytes);
}

bool tq_gpu_fit_pinned(tq_gpu *gpu, tq_pinned_array *array, size_t bytes) {
    if (bytes > array->bytes && !gpu->failed) {
        const size_t wanted = TQ_MAX(array->data ? bytes + bytes / 4 : bytes, (size_t)LEAST_PINNED_BYTES);
        tq_gpu_release_pinned(gpu, array);
        array->data = gpu->driver->allocate_pinned(gpu, wanted);
        array->bytes = array->data ? wanted : 0;
    }
    return bytes <= array->bytes;
}

static size_t aligned(size_t bytes) {
    return TQ_CEIL_DIV(bytes, ALIGNMENT) * ALIGNMENT;
}

void tq_gpu_upload(tq_gpu *gpu, tq_gpu_place to, const void *from, size_t bytes) {
    for (size_t done = 0, piece = 0; done < bytes && !gpu->failed; done += piece) {
        if (gpu->outbox_end == gpu->outbox.bytes) {
            tq_gpu_wait(gpu);
        }
        piece = TQ_MIN(bytes - done, gpu->outbox.bytes - gpu->outbox_end);
        const void *copy = memcpy(gpu->outbox.data + gpu->outbox_end, (const uint8_t *)from + done, piece);
        gpu->driver->upload(gpu, (tq_gpu_place){to.memory, to.offset + done}, copy, piece);
        gpu->outbox_end += aligned(piece);
    }
}

void tq_gpu_download(tq_gpu *gpu, void *to, tq_gpu_place from, size_t bytes) {
    if (bytes > 0 && !gpu->failed) {
        gpu->driver->download(gpu, to, from, bytes);
    }
}

void tq_gpu_copy(tq_gpu *gpu, tq_gpu_place to, tq_gpu_place from, size_t bytes) {
    if (bytes > 0 && !gpu->failed) {
        gpu->driver->copy(gpu, to, from, bytes);
    }
}

void tq_gpu_zero(tq_gpu *gpu, tq_gpu_place to, size_t bytes) {
    if (bytes > 0 && !gpu->failed) {
        gpu->driver->zero(gpu, to, bytes);
    }
}

bool tq_gpu_fit_list(tq_gpu_list *list, size_t bytes) {
    if (bytes > list->bytes) {
        void *larger = realloc(list->data, 2 * bytes);
        if (!larger) {
            return false;
        }
        *list = (tq_gpu_list){larger, 2 * bytes};
    }
    return true;
}

void *tq_gpu_add_list(tq_gpu *gpu, size_t bytes, uint32_t *offset) {
    const size_t end = gpu->lists_end + (bytes / LIST_ALIGNMENT + 1) * LIST_ALIGNMENT;
    if (end > UINT32_MAX || !tq_gpu_fit_list(&gpu->lists, end)) {
        gpu->lists_lack_memory = true;
        return nullptr;
    }
    *offset = (uint32_t)gpu->lists_end;
    gpu->lists_end = end;
    return tq_gpu_list_at(gpu, *offset);
}

// The queue runs in order, so new lists may take the place of those that earlier launches still need.
bool tq_gpu_send_lists(tq_gpu *gpu, tq_gpu_launch *launch) {
    const bool sent =
        !gpu->lists_lack_memory && tq_gpu_stage(gpu, launch, TQ_LIST_INPUT, gpu->lists.data, gpu->lists_end);
    gpu->lists_end = 0;
    gpu->lists_lack_memory = false;
    return sent;
}

void tq_gpu_bind(tq_gpu_launch *launch, int which, tq_gpu_place place) {
    launch->buffers[TQ_BUFFER_INPUT + which] = place.memory;
    launch->arguments.offsets[which] = place.offset;
}

bool tq_gpu_stage(tq_gpu *gpu, tq_gpu_launch *launch, int which, const void *data, size_t bytes) {
    const bool fits = tq_gpu_fit(gpu, &gpu->staged[which], bytes);
    const tq_gpu_place place = {gpu->staged[which].memory, 0};
    tq_gpu_bind(launch, which, place);
    tq_gpu_upload(gpu, place, data, fits && data ? bytes : 0);
    return fits;
}

void tq_gpu_unstage(tq_gpu *gpu, void *data, size_t bytes) {
    tq_gpu_download(gpu, data, (tq_gpu_place){gpu->staged[TQ_INPUTS].memory, 0}, bytes);
    tq_gpu_wait(gpu);
}

void tq_gpu_run(tq_gpu *gpu, tq_gpu_launch *launch, tq_kernel kernel, size_t groups, size_t local_words) {
    if (groups == 0 || gpu->failed) {
        return;
    }
    launch->kernel = kernel;
    launch->groups = groups;
    launch->local_words = TQ_MAX(local_words, (size_t)4);
    launch->buffers[TQ_BUFFER_COMMON] = gpu->common;
    // Kernels work out addresses in buffers that they do not read, so each needs one.
    for (int i = 0; i < TQ_BUFFERS; i++) {
        launch->buffers[i] = launch->buffers[i] ? launch->buffers[i] : gpu->common;
    }
    gpu->driver->launch(gpu, launch);
}

void tq_gpu_run_by_threads(tq_gpu *gpu, tq_gpu_launch *launch, tq_kernel kernel, size_t threads) {
    launch->arguments.count = (int32_t)threads;
    tq_gpu_run(gpu, launch, kernel, TQ_CEIL_DIV(threads, (size_t)gpu->group_size), 0);
}

int tq_gpu_resident_groups(tq_gpu *gpu, tq_kernel kernel, size_t local_words) {
    enum { USUAL_GROUPS = 4 };
    if (!gpu->driver->resident_groups) {
        return USUAL_GROUPS;
    }
    if (gpu->residents[kernel].local_words != local_words) {
        gpu->residents[kernel].local_words = local_words;
        gpu->residents[kernel].groups = gpu->driver->resident_groups(gpu, kernel, local_words);
    }
    return TQ_MAX(gpu->residents[kernel].groups, 1);
}
