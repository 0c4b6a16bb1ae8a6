// The flipped entries of element masks. There is at most one for each example, so they are
// visited one by one after the sweep, which then needs no test for them.
#pragma once

#include "kernels.h"

namespace lbd::cpu {

void flip_elements(const Forward& job);
void add_flip_corrections(const Backward& job, float* grad_logit);

}  // namespace lbd::cpu
