// The variants of the dropout kernels, numbered as lbd_kernels/_ops/dropout/form.py numbers them.
#pragma once

namespace lbd {

enum class Estimator { kOnePass, kArm, kDisarm, kFlip };
enum class Activation { kNone, kRelu, kGelu };

}  // namespace lbd
