// llama.cpp cannot open a file with TQ weights, so it gets a copy in which they are laid out for our kernels.
#pragma once

// The path to give llama.cpp: the model's own, or that of its copy in the cache folder, which is made if need be.
const char *hosted_path(const char *path);
