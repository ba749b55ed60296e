// Keeps account of the GPU's buffers, and pools those that kernels use as workspace.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "../discovery/device.h"

void* memory_allocate(const Facts* facts, size_t size);
void memory_free(void* buffer);

// A model asks for the same workspaces on each call, so only its first call reaches the driver.
void* memory_borrow(const Facts* facts, size_t size);
void memory_give_back(void* buffer);

uint64_t memory_held(void);
uint64_t memory_peak(void);
