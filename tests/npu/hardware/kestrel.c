/* A model of the Kestrel, the made-up NPU of examples/kestrel. It knows the stream's format, and nothing of convkit.
 *
 *     kestrel STREAM CONSTANTS INPUT OUTPUT
 *
 * INPUT and OUTPUT hold the bytes of the model's inputs and outputs, one after another. It prints its traffic.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DMA = 1, CONV, DEPTHWISE, ADD, RESCALE, MAX_POOL, MEAN, PAD };
enum { SRAM, ARENA, CONSTANTS, BLOCK = 32, SRAM_BYTES = 512000, MOST_PORTS = 64 };

typedef struct { int8_t *bytes; size_t size; } Memory;
typedef struct { int8_t *bytes; int rows, columns, channels, is_plain; } Image;
typedef struct { int size[2], stride[2], margin[2]; } Window;
typedef struct { int least, most; } Clamp;

static Memory memories[3], stream; /* the top two bits of an address choose the memory */
static size_t position;            /* in the stream, in bits */
static unsigned long long dram_bytes;

static void require(int condition, const char *fault) {
    if (!condition) {
        fprintf(stderr, "kestrel: %s, near byte %zu of the stream\n", fault, position / 8);
        exit(1);
    }
}

static Memory loaded(const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && !fseek(file, 0, SEEK_END), "a file cannot be read");
    Memory memory = {NULL, (size_t)ftell(file)};
    rewind(file);
    memory.bytes = malloc(memory.size + 1);
    require(memory.bytes && fread(memory.bytes, 1, memory.size, file) == memory.size, "a file cannot be read");
    fclose(file);
    return memory;
}

static Memory uninitialized(size_t size) {
    Memory memory = {malloc(size + 1), size};
    require(memory.bytes != NULL, "there is no room for a memory");
    for (size_t i = 0; i < size; i++) memory.bytes[i] = (int8_t)(i * 37 + 11);
    return memory;
}

static uint32_t field(int bits) {
    uint32_t value = 0;
    require(position + bits <= 8 * stream.size, "the stream ends inside a command");
    for (int i = 0; i < bits; i++, position++) value |= (uint32_t)(stream.bytes[position / 8] >> position % 8 & 1) << i;
    return value;
}

static int signed_byte(void) { return (int8_t)field(8); }

static int8_t *at(uint32_t address, size_t size) {
    uint32_t memory = address >> 30, offset = address & 0x3fffffff;
    require(memory <= CONSTANTS && offset + size <= memories[memory].size, "an address lies outside its memory");
    return memories[memory].bytes + offset;
}

static int filled(int channels) { return (channels + BLOCK - 1) / BLOCK * BLOCK; }

/* The compute units reach images only in SRAM. */
static Image placed(Image x, uint32_t address) {
    require(address >> 30 == SRAM && address % 32 == 0, "an image is not aligned in SRAM");
    x.bytes = at(address, (size_t)x.rows * x.columns * (x.is_plain || x.rows * x.columns == 1 ? x.channels : filled(x.channels)));
    return x;
}

static void read_images(Image *x, Image *result, int x_is_plain) {
    uint32_t addresses[2];
    Image *images[2] = {x, result};
    for (int i = 0; i < 2; i++) addresses[i] = field(32);
    for (int i = 0; i < 2; i++) {
        Image image = {.is_plain = i == 0 && x_is_plain};
        image.rows = field(16), image.columns = field(16), image.channels = field(16);
        *images[i] = placed(image, addresses[i]);
    }
}

static Window read_window(void) {
    Window window;
    for (int i = 0; i < 2; i++) window.size[i] = field(4);
    for (int i = 0; i < 2; i++) window.stride[i] = field(4);
    for (int i = 0; i < 2; i++) window.margin[i] = field(4);
    return window;
}

static Clamp read_clamp(void) {
    Clamp clamp;
    clamp.least = signed_byte(), clamp.most = signed_byte();
    return clamp;
}

static int8_t *element(Image x, int row, int column, int channel) {
    if (x.is_plain) return x.bytes + (row * x.columns + column) * x.channels + channel;
    return x.bytes + ((channel / BLOCK * x.rows + row) * x.columns + column) * BLOCK + channel % BLOCK;
}

static int is_inside(Image x, int row, int column) { return row >= 0 && row < x.rows && column >= 0 && column < x.columns; }

/* value / 2^shift, with halves rounded up */
static int64_t shifted(int64_t value, int shift) {
    if (shift <= 0) return value * ((int64_t)1 << (shift < -30 ? 30 : -shift));
    return shift > 62 ? 0 : (value + ((int64_t)1 << (shift - 1))) >> shift;
}

static int8_t clamped(int64_t value, Clamp clamp) {
    return (int8_t)(value < clamp.least ? clamp.least : value > clamp.most ? clamp.most : value);
}

#define FOR_EACH(image) \
    for (int row = 0; row < image.rows; row++) \
        for (int column = 0; column < image.columns; column++) \
            for (int channel = 0; channel < image.channels; channel++)

static void dma(void) {
    uint32_t length = field(24), source = field(32), target = field(32), counts[3], from[3], to[3];
    for (int i = 0; i < 3; i++) counts[i] = field(32);
    for (int i = 0; i < 3; i++) from[i] = field(32);
    for (int i = 0; i < 3; i++) to[i] = field(32);
    require(target >> 30 != CONSTANTS, "a DMA writes to the constants");
    for (uint32_t i = 0; i < counts[0]; i++)
        for (uint32_t j = 0; j < counts[1]; j++)
            for (uint32_t k = 0; k < counts[2]; k++) {
                int8_t *read = at(source + i * from[0] + j * from[1] + k * from[2], length);
                int8_t *written = at(target + i * to[0] + j * to[1] + k * to[2], length);
                for (uint32_t n = 0; n < length; n++) written[n] = read[n];
                dram_bytes += length * ((source >> 30 == ARENA) + (target >> 30 == ARENA));
            }
}

static int32_t window_sum(Image x, Window w, const int8_t *filter, int is_depthwise, int row, int column, int channel) {
    int32_t sum = 0;
    for (int i = 0; i < w.size[0]; i++)
        for (int j = 0; j < w.size[1]; j++) {
            int r = row * w.stride[0] + i - w.margin[0], c = column * w.stride[1] + j - w.margin[1];
            if (!is_inside(x, r, c)) continue;
            if (is_depthwise) {
                sum += *element(x, r, c, channel) * filter[(i * w.size[1] + j) * x.channels + channel];
                continue;
            }
            const int8_t *weights = filter + ((channel * w.size[0] + i) * w.size[1] + j) * filled(x.channels);
            for (int first = 0; first < x.channels; first += BLOCK) {
                const int8_t *values = element(x, r, c, first);
                int lanes = x.channels - first < BLOCK ? x.channels - first : BLOCK;
                for (int k = 0; k < lanes; k++) sum += values[k] * weights[first + k];
            }
        }
    return sum;
}

static void convolve(int is_depthwise, int pool, int x_is_plain) {
    Image x, result;
    Window window = read_window();
    read_images(&x, &result, x_is_plain);
    size_t taps = (size_t)window.size[0] * window.size[1] * (is_depthwise ? 1 : filled(x.channels));
    const int8_t *filter = at(field(32), taps * result.channels), *biases = at(field(32), 4 * result.channels);
    const int8_t *shifts = at(field(32), result.channels);
    Clamp clamp = read_clamp();
    FOR_EACH(result) {
        int32_t bias, largest = INT32_MIN;
        memcpy(&bias, biases + 4 * channel, 4);
        for (int i = 0; i < pool * pool; i++) {
            int32_t sum = bias + window_sum(x, window, filter, is_depthwise, row * pool + i / pool, column * pool + i % pool, channel);
            largest = sum > largest ? sum : largest;
        }
        *element(result, row, column, channel) = clamped(shifted(largest, shifts[channel]), clamp);
    }
}

static void add(void) {
    Image x, result;
    int x_shift = signed_byte(), y_shift = signed_byte(), finer = x_shift < y_shift ? x_shift : y_shift;
    field(8);
    read_images(&x, &result, 0);
    Image y = placed(x, field(32));
    Clamp clamp = read_clamp();
    FOR_EACH(result) {
        int64_t sum = shifted(*element(x, row, column, channel), finer - x_shift);
        sum += shifted(*element(y, row, column, channel), finer - y_shift);
        *element(result, row, column, channel) = clamped(shifted(sum, -finer), clamp);
    }
}

static void rescale(void) {
    Image x, result;
    int shift = signed_byte();
    field(16);
    read_images(&x, &result, 0);
    Clamp clamp = read_clamp();
    FOR_EACH(result) *element(result, row, column, channel) = clamped(shifted(*element(x, row, column, channel), -shift), clamp);
}

static void max_pool(void) {
    Image x, result;
    Window w = read_window();
    read_images(&x, &result, 0);
    Clamp clamp = read_clamp();
    FOR_EACH(result) {
        int largest = INT8_MIN;
        for (int i = 0; i < w.size[0]; i++)
            for (int j = 0; j < w.size[1]; j++) {
                int r = row * w.stride[0] + i - w.margin[0], c = column * w.stride[1] + j - w.margin[1];
                if (is_inside(x, r, c) && *element(x, r, c, channel) > largest) largest = *element(x, r, c, channel);
            }
        *element(result, row, column, channel) = clamped(largest, clamp);
    }
}

static void mean(void) {
    Image x, result;
    int shift = signed_byte();
    field(16);
    read_images(&x, &result, 0);
    FOR_EACH(result) {
        int64_t sum = 0, pixels = x.rows * x.columns;
        for (int i = 0; i < pixels; i++) sum += *element(x, i / x.columns, i % x.columns, channel);
        int64_t divisor = shifted(pixels, shift < 0 ? shift : 0), twice = 2 * shifted(sum, shift > 0 ? -shift : 0) + divisor;
        int64_t rounded = twice / (2 * divisor) - (twice % (2 * divisor) < 0);
        *element(result, row, column, channel) = clamped(rounded, (Clamp){INT8_MIN, INT8_MAX});
    }
}

static void pad(void) {
    Image x, result;
    int top = field(12), left = field(12);
    read_images(&x, &result, 0);
    FOR_EACH(result) {
        int is_margin = !is_inside(x, row - top, column - left);
        *element(result, row, column, channel) = is_margin ? 0 : *element(x, row - top, column - left, channel);
    }
}

static void run_command(void) {
    int opcode = field(4), pool = field(2), x_is_plain = field(2);
    switch (opcode) {
    case DMA: dma(); break;
    case CONV: convolve(0, pool, x_is_plain); break;
    case DEPTHWISE: convolve(1, pool, x_is_plain); break;
    case ADD: add(); break;
    case RESCALE: rescale(); break;
    case MAX_POOL: max_pool(); break;
    case MEAN: mean(); break;
    case PAD: pad(); break;
    default: require(0, "there is no such opcode");
    }
    position += -position % 32;
}

int main(int count, char **paths) {
    require(count == 5, "usage: kestrel STREAM CONSTANTS INPUT OUTPUT");
    stream = loaded(paths[1]);
    require(field(32) == 0x5453454b, "this is no stream for the Kestrel");
    uint32_t commands = field(32);
    memories[SRAM] = uninitialized(SRAM_BYTES);
    memories[ARENA] = uninitialized(field(32));
    memories[CONSTANTS] = loaded(paths[2]);

    Memory ports[MOST_PORTS], input = loaded(paths[3]);
    int inputs = field(16), all_ports = inputs + field(16);
    require(all_ports <= MOST_PORTS, "there are too many inputs and outputs");
    size_t taken = 0;
    for (int i = 0; i < all_ports; i++) {
        uint32_t address = field(32);
        ports[i].size = field(32), ports[i].bytes = at(address, ports[i].size);
        if (i >= inputs) continue;
        require(taken + ports[i].size <= input.size, "the input is too short");
        memcpy(ports[i].bytes, input.bytes + taken, ports[i].size);
        taken += ports[i].size;
    }

    for (uint32_t i = 0; i < commands; i++) run_command();
    require(position == 8 * stream.size, "the stream goes on after its last command");

    FILE *output = fopen(paths[4], "wb");
    require(output != NULL, "the output cannot be written");
    for (int i = inputs; i < all_ports; i++) fwrite(ports[i].bytes, 1, ports[i].size, output);
    printf("%u commands, %llu bytes of activations to and from DRAM\n", commands, dram_bytes);
    return fclose(output) != 0;
}
