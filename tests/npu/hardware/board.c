/* The board that the recipe's firmware.c runs on: the model of the Kestrel.
 *
 *     board STREAM CONSTANTS IMAGE LOGITS
 */
#define main run_from_files
#include "kestrel.c"
#undef main
#include "firmware.c"

void *board_map(uint32_t address) { return at(address, 0); }

void board_run_npu(const uint8_t *bytes, uint32_t size) {
    stream = (Memory){(int8_t *)bytes, size};
    position = 32;
    uint32_t commands = field(32), arena = field(32), inputs = field(16), outputs = field(16);
    require(arena == MODEL_ARENA_BYTES, "model.h is not that of this stream");
    position += 64 * (inputs + outputs);
    while (commands--) run_command();
    require(position == 8 * stream.size, "the stream goes on after its last command");
}

int main(int count, char **paths) {
    require(count == 5, "usage: board STREAM CONSTANTS IMAGE LOGITS");
    Memory commands = loaded(paths[1]), constants = loaded(paths[2]), image = loaded(paths[3]);
    memories[SRAM] = uninitialized(SRAM_BYTES);
    memories[ARENA] = uninitialized(MODEL_ARENA_BYTES);
    memories[CONSTANTS] = uninitialized(constants.size);

    float logits[MODEL_OUTPUT_LOGITS_BYTES];
    model_load((uint8_t *)constants.bytes, constants.size);
    model_run((uint8_t *)commands.bytes, (float *)image.bytes, logits);

    FILE *output = fopen(paths[4], "wb");
    require(output && fwrite(logits, sizeof logits, 1, output) == 1, "the output cannot be written");
    return fclose(output) != 0;
}
