/* The table of instruction sets. Only a set's own kernels use its instructions, so the module loads anywhere. */
#include "kernels.h"

#if defined(__x86_64__)
extern const InstructionSet avx2, avx_vnni, avx512, avx512_vnni, avx512_bf16;
const InstructionSet *const INSTRUCTION_SETS[] = {&avx2, &avx_vnni, &avx512, &avx512_vnni, &avx512_bf16, NULL};
#elif defined(__aarch64__)
extern const InstructionSet neon, neon_dotprod, neon_i8mm;
const InstructionSet *const INSTRUCTION_SETS[] = {&neon, &neon_dotprod, &neon_i8mm, NULL};
#else
const InstructionSet *const INSTRUCTION_SETS[] = {NULL};
#endif
