/* The portable drivers. A file in isa/ says how its instruction set multiplies, and then includes this once.
 *
 * It defines NAME, `supported`, `dot` (see tile.h), and these formats:
 *   USUAL_FORMAT           of both products by default
 *   INT8_FORMAT            of a linear layer that is asked for int8: INT8, unless that would be no faster
 * The header for its registers (ymm.h, zmm.h or neon.h) gives the tile's size and the other arithmetic. */
#include "attention.h"
#include "decoder.h"
#include "linear.h"
#include "pack.h"

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

static size_t layer_scratch_bytes(const Layer *layer, int threads) {
    return larger(linear_scratch_bytes(layer, threads), pack_scratch_bytes(layer, threads));
}

const InstructionSet NAME = {
    NAME_OF(NAME), USUAL_FORMAT, supported,
    packed_bytes, layer_scratch_bytes, pack, linear,
    attention_scratch_bytes, attend,
    cache_bytes, step_scratch_bytes, decode,
};
