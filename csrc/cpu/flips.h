// The flipped entries of element masks. There is at most one for each example, so they are
// visited one by one after the sweep, which then needs no test for them.
#pragma once

#include "../common/picking.h"
#include "kernels.h"

namespace lbd::cpu {

// It reads only the job's input, and what is fused before the mask.
void pick_flips(const Forward& job, const Draw* draws, int64_t* entries, float* weights);
void flip_elements(const Forward& job);
void add_flip_corrections(const Backward& job, float* grad_logit);

}  // namespace lbd::cpu
