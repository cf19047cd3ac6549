/* GPT-2 from its safetensors checkpoint, under a memory budget, with no Python.
 *
 *     gpt2 CHECKPOINT BUDGET COUNT TOKEN...      continues the token ids by COUNT, greedily
 *
 * Every use of a weight is lease, compute, release. noria learns the order and reads ahead. */
#include <math.h>
#include <noria.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The sizes of openai-community/gpt2. */
enum { LAYERS = 12, WIDTH = 768, HEAD = 64, VOCABULARY = 50257, CONTEXT = 1024 };
enum { SLICE_ROWS = 4096 }; /* of the token table, which alone may be larger than the budget */
enum { SLICES = (VOCABULARY + SLICE_ROWS - 1) / SLICE_ROWS };

typedef struct {
    uint32_t weight, bias;
    int inputs, outputs;
} layer;

static noria_runtime *rt;
static noria_checkpoint *checkpoint;
static noria_error err;

static uint32_t token_slices[SLICES], positions;
static struct { layer norm_1, attend, project, norm_2, widen, narrow; } blocks[LAYERS];
static layer final_norm;

/* Activations, and each block's queries, keys and values, for every position. */
static float x[CONTEXT * WIDTH], y[CONTEXT * WIDTH], wide[CONTEXT * 4 * WIDTH];
static float qkv[LAYERS][CONTEXT][3 * WIDTH];

static void check(noria_status status) {
    if (status == NORIA_OK) return;
    (void)fprintf(stderr, "gpt2: %s\n", err.message);
    exit(1);
}

/* ---- Telling noria where the weights are ---------------------------------------------------- */

static size_t find(const char *name, int floats) {
    size_t index;
    NORIA_INIT(noria_tensor_info, info);
    check(noria_checkpoint_find(checkpoint, name, &index, &err));
    check(noria_checkpoint_tensor(checkpoint, index, &info, &err));
    if (info.dtype == NORIA_DTYPE_F32 && info.bytes == floats * sizeof(float)) return index;
    (void)fprintf(stderr, "gpt2: %s has another size or type; use openai-community/gpt2\n", name);
    exit(1);
}

static uint32_t add(const char *name, int floats, uint32_t flags) {
    uint32_t weight;
    NORIA_INIT(noria_weight_desc, options);
    options.flags = flags;
    check(noria_checkpoint_add(checkpoint, find(name, floats), rt, &options, &weight, &err));
    return weight;
}

static layer add_layer(int block, const char *part, int inputs, int outputs) {
    char weight[64], bias[64];
    (void)snprintf(weight, sizeof weight, "h.%d.%s.weight", block, part);
    (void)snprintf(bias, sizeof bias, "h.%d.%s.bias", block, part);
    uint32_t first = add(weight, inputs * outputs, 0);
    return (layer){first, add(bias, outputs, 0), inputs, outputs};
}

/* A weight is any range of a file, so one tensor can be streamed as several. */
static void add_token_table(void) {
    NORIA_INIT(noria_tensor_info, info);
    NORIA_INIT(noria_weight_desc, desc);
    noria_range range;
    check(noria_checkpoint_tensor(checkpoint, find("wte.weight", VOCABULARY * WIDTH), &info, &err));
    check(noria_source_open(rt, info.path, &range.source, &err));
    desc.name = info.name;
    desc.ranges = &range;
    desc.range_count = 1;
    desc.row_bytes = WIDTH * sizeof(float);
    uint64_t slice_bytes = SLICE_ROWS * desc.row_bytes;
    for (int i = 0; i < SLICES; i++) {
        range.offset = info.offset + i * slice_bytes;
        range.bytes = i + 1 < SLICES ? slice_bytes : info.bytes - i * slice_bytes;
        check(noria_weight_add(rt, &desc, &token_slices[i], &err));
    }
}

static void add_weights(void) {
    positions = add("wpe.weight", CONTEXT * WIDTH, NORIA_WEIGHT_TABLE);
    for (int b = 0; b < LAYERS; b++) {
        blocks[b].norm_1 = add_layer(b, "ln_1", 1, WIDTH);
        blocks[b].attend = add_layer(b, "attn.c_attn", WIDTH, 3 * WIDTH);
        blocks[b].project = add_layer(b, "attn.c_proj", WIDTH, WIDTH);
        blocks[b].norm_2 = add_layer(b, "ln_2", 1, WIDTH);
        blocks[b].widen = add_layer(b, "mlp.c_fc", WIDTH, 4 * WIDTH);
        blocks[b].narrow = add_layer(b, "mlp.c_proj", 4 * WIDTH, WIDTH);
    }
    final_norm.weight = add("ln_f.weight", WIDTH, 0);
    final_norm.bias = add("ln_f.bias", WIDTH, 0);
    add_token_table();
}

/* ---- The forward pass ----------------------------------------------------------------------- */

static noria_lease *lease_layer(layer l, const float **weight, const float **bias) {
    noria_request requests[] = {{.weight = l.weight}, {.weight = l.bias}};
    noria_view views[2];
    noria_lease *lease;
    check(noria_lease_acquire(rt, requests, 2, NULL, views, &lease, &err));
    *weight = views[0].data;
    *bias = views[1].data;
    return lease;
}

static void add_row(uint32_t table, uint64_t row, float *out) {
    noria_request request = {.weight = table, .rows = &row, .row_count = 1};
    noria_view view;
    noria_lease *lease;
    check(noria_lease_acquire(rt, &request, 1, NULL, &view, &lease, &err));
    /* A table that is in memory anyway is handed over whole. */
    const float *values = (float *)view.data + (view.flags & NORIA_VIEW_ROWS ? 0 : row * WIDTH);
    for (int i = 0; i < WIDTH; i++) out[i] += values[i];
    check(noria_lease_release(lease, &err));
}

static void linear(layer l, const float *in, float *out, int count) {
    const float *weight, *bias;
    noria_lease *lease = lease_layer(l, &weight, &bias);
    for (int t = 0; t < count; t++, in += l.inputs, out += l.outputs) {
        memcpy(out, bias, l.outputs * sizeof *out);
        for (int i = 0; i < l.inputs; i++)
            for (int o = 0; o < l.outputs; o++) out[o] += in[i] * weight[i * l.outputs + o];
    }
    check(noria_lease_release(lease, &err));
}

static void normalize(layer l, const float *in, float *out, int count) {
    const float *weight, *bias;
    noria_lease *lease = lease_layer(l, &weight, &bias);
    for (int t = 0; t < count; t++, in += WIDTH, out += WIDTH) {
        float mean = 0, variance = 0;
        for (int i = 0; i < WIDTH; i++) mean += in[i] / WIDTH;
        for (int i = 0; i < WIDTH; i++) variance += (in[i] - mean) * (in[i] - mean) / WIDTH;
        for (int i = 0; i < WIDTH; i++)
            out[i] = (in[i] - mean) / sqrtf(variance + 1e-5F) * weight[i] + bias[i];
    }
    check(noria_lease_release(lease, &err));
}

static float dot(const float *a, const float *b, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

static void attend(float (*seen)[3 * WIDTH], int position, float *out) {
    memset(out, 0, WIDTH * sizeof *out);
    for (int h = 0; h < WIDTH; h += HEAD) {
        float scores[CONTEXT], top = -INFINITY, sum = 0;
        for (int t = 0; t <= position; t++) {
            scores[t] = dot(seen[position] + h, seen[t] + WIDTH + h, HEAD) / sqrtf(HEAD);
            top = fmaxf(top, scores[t]);
        }
        for (int t = 0; t <= position; t++) sum += scores[t] = expf(scores[t] - top);
        for (int t = 0; t <= position; t++)
            for (int i = h; i < h + HEAD; i++) out[i] += scores[t] / sum * seen[t][2 * WIDTH + i];
    }
}

static float gelu(float v) { return v / 2 * (1 + tanhf(0.7978846F * (v + 0.044715F * v * v * v))); }

static int likeliest_token(const float *state) {
    int best = 0;
    float top = -INFINITY;
    for (int i = 0; i < SLICES; i++) {
        noria_request request = {.weight = token_slices[i]};
        noria_view view;
        noria_lease *lease;
        check(noria_lease_acquire(rt, &request, 1, NULL, &view, &lease, &err));
        for (int row = 0; row < (int)(view.bytes / sizeof(float) / WIDTH); row++) {
            float logit = dot(state, (float *)view.data + row * WIDTH, WIDTH);
            if (logit > top) top = logit, best = i * SLICE_ROWS + row;
        }
        check(noria_lease_release(lease, &err));
    }
    return best;
}

/* Runs `count` new tokens, the first of them at position `start`, and gives the next. */
static int step(const int *tokens, int start, int count) {
    memset(x, 0, count * sizeof(float[WIDTH]));
    for (int t = 0; t < count; t++) {
        add_row(token_slices[tokens[t] / SLICE_ROWS], tokens[t] % SLICE_ROWS, x + t * WIDTH);
        add_row(positions, start + t, x + t * WIDTH);
    }
    for (int b = 0; b < LAYERS; b++) {
        normalize(blocks[b].norm_1, x, y, count);
        linear(blocks[b].attend, y, qkv[b][start], count);
        for (int t = 0; t < count; t++) attend(qkv[b], start + t, wide + t * WIDTH);
        linear(blocks[b].project, wide, y, count);
        for (int i = 0; i < count * WIDTH; i++) x[i] += y[i];

        normalize(blocks[b].norm_2, x, y, count);
        linear(blocks[b].widen, y, wide, count);
        for (int i = 0; i < count * 4 * WIDTH; i++) wide[i] = gelu(wide[i]);
        linear(blocks[b].narrow, wide, y, count);
        for (int i = 0; i < count * WIDTH; i++) x[i] += y[i];
    }
    normalize(final_norm, x + (count - 1) * WIDTH, y, 1);
    return likeliest_token(y);
}

/* ---- The program ---------------------------------------------------------------------------- */

static int number_below(const char *text, int limit, const char *what) {
    char *end;
    long number = strtol(text, &end, 10);
    if (end != text && !*end && number >= 0 && number < limit) return (int)number;
    (void)fprintf(stderr, "gpt2: '%s' is no %s; pass 0 to %d\n", text, what, limit - 1);
    exit(2);
}

int main(int argc, char **argv) {
    int tokens[CONTEXT], prompt = argc - 4;
    if (prompt < 1 || prompt > CONTEXT) {
        (void)fprintf(stderr, "usage: gpt2 CHECKPOINT BUDGET COUNT TOKEN... (1 to 1024 of them)\n");
        return 2;
    }
    int count = number_below(argv[3], CONTEXT - prompt + 2, "count that fits the context");
    for (int t = 0; t < prompt; t++) tokens[t] = number_below(argv[4 + t], VOCABULARY, "token id");

    NORIA_INIT(noria_config, config);
    check(noria_parse_size(argv[2], &config.ram_bytes, &err));
    check(noria_runtime_open(&config, &rt, &err));
    check(noria_checkpoint_open(argv[1], &checkpoint, &err));
    add_weights();
    noria_checkpoint_close(checkpoint);
    check(noria_runtime_plan(rt, &err));

    for (int i = 0; i < count; i++) {
        tokens[0] = i == 0 ? step(tokens, 0, prompt) : step(tokens, prompt + i - 1, 1);
        printf("%d%c", tokens[0], i + 1 < count ? ' ' : '\n');
        (void)fflush(stdout);
    }

    NORIA_INIT(noria_stats, stats);
    check(noria_stats_get(rt, 0, &stats, &err));
    (void)fprintf(stderr, "%.0f MiB of weights in at most %.0f MiB; %.0f MiB read\n",
                  stats.weight_bytes / 0x1p20, stats.peak_ram_bytes / 0x1p20,
                  stats.bytes_read / 0x1p20);
    noria_runtime_close(rt);
    return 0;
}
