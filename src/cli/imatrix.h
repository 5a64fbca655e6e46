// The importance of each column of a model's matrices, from a file that llama-imatrix wrote in either of its formats.
#pragma once

#include "weights/gguf.h"

typedef struct imatrix imatrix;

imatrix *read_imatrix(const char *path);

// A row for each matrix of the tensor, or nullptr if the file has none. Stops if it has one of another size.
const float *importance_of(const imatrix *from, const gguf_tensor *tensor);
