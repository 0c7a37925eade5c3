/* The contract between mbridge and a plugin. Plain C: no exception or library type crosses it.
 *
 * Within a major version, fields and functions are only appended. Every struct starts with its size, and a reader
 * takes the fields beyond it as zero. The host copies what it is given before a call returns. */
#ifndef MBRIDGE_ABI_H
#define MBRIDGE_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MB_ABI_MAJOR 1
#define MB_MAX_RANK 6

/* One call from the host into a plugin. Valid until that call returns, and on that thread only. */
typedef struct mb_call mb_call;

/* Hugging Face's config.json, or the fields of Megatron's model provider. */
enum { MB_HF = 0, MB_MEGATRON = 1 };

enum { MB_ABSENT = 0, MB_NULL, MB_BOOL, MB_INTEGER, MB_REAL, MB_TEXT, MB_LIST, MB_OBJECT };

typedef struct mb_value {
  size_t struct_size;
  int32_t kind;
  int64_t integer; /* also a bool, and the length of a list or an object */
  double real;
  const char* text; /* from the host: valid until the next `set` */
} mb_value;

enum {
  MB_WEIGHT = 0, /* each element is in exactly one piece */
  MB_COPY,       /* equal to another tensor: checked on import, written again on export */
  MB_DERIVED     /* follows from the config: dropped if present, and never written */
};

typedef struct mb_hf_tensor {
  size_t struct_size;
  const char* name;
  int32_t rank;
  int64_t shape[MB_MAX_RANK];
  int32_t role;
  int32_t copy_of;
} mb_hf_tensor;

enum {
  MB_EXPERTS = 1,    /* the first axis counts routed experts */
  MB_VOCABULARY = 2, /* Megatron may add rows */
  MB_FLOAT32 = 4,    /* Megatron keeps it in float32 */
  MB_NEVER_NARROW = 8,
  MB_QUANTISABLE = 16,    /* a linear layer's weight that loaders accept quantised; all others stay plain */
  MB_SERVED_TOGETHER = 32 /* servers fuse it with the sibling modules that are so marked, under one global scale */
};

/* Rows that tensor parallelism cuts on their own. A named section is stored under a key of its own. */
typedef struct mb_section {
  int64_t rows;
  const char* name;
} mb_section;

/* A parameter of the whole Megatron model, under its module's name with layers counted globally. */
typedef struct mb_parameter {
  size_t struct_size;
  const char* name;
  const char* other_name; /* under layer specs that fuse differently; may be null */
  int32_t rank;
  int64_t shape[MB_MAX_RANK];
  int32_t parallel_axis; /* the one that tensor parallelism cuts, or -1 */
  uint32_t flags;
  int32_t section_count; /* along the first axis after any experts */
  const mb_section* sections;
} mb_parameter;

/* The piece's axis k runs along the tensor's axis[k] from `origin`, step[k] elements at a time. */
typedef struct mb_view {
  int32_t tensor;
  int64_t origin[MB_MAX_RANK];
  int32_t axis[MB_MAX_RANK];
  int32_t step[MB_MAX_RANK];
} mb_view;

/* Elements that a Hugging Face tensor and a Megatron parameter have in common. */
typedef struct mb_piece {
  size_t struct_size;
  int32_t rank;
  int64_t size[MB_MAX_RANK];
  mb_view views[2]; /* by MB_HF and MB_MEGATRON */
} mb_piece;

/* A module for which Megatron's loader wants an `_extra_state` entry. */
typedef struct mb_module {
  size_t struct_size;
  const char* name;
  int64_t experts;        /* zero for a module that is not a group of experts */
  int32_t outside_engine; /* not a Transformer Engine module */
} mb_module;

typedef struct mb_option {
  const char* name;
  int32_t count;
  const double* values;
} mb_option;

/* One step of the forward pass, as one device would run it. ops.hpp lists the names, and what each takes. Ops are
 * checked only when a model is run, so one that the host lacks does not hinder a conversion. */
typedef struct mb_op {
  size_t struct_size;
  const char* name;
  const char* place; /* in the model, for messages; may be null */
  int32_t input_count;
  const int32_t* inputs; /* earlier ops */
  int32_t parameter_count;
  const int32_t* parameters;
  int32_t option_count;
  const mb_option* options;
} mb_op;

/* Once a call has failed, these do nothing more, and those that return a number return -1. */
typedef struct mb_host {
  size_t struct_size;
  uint32_t abi_major;

  /* The call cannot go on. */
  void (*fail)(mb_call* call, const char* message);
  /* The other side cannot express a setting. The call goes on, so that the user hears of them all. */
  void (*refuse)(mb_call* call, const char* message);

  /* A path is keys and list positions with slashes between. Setting a list or an object makes an empty one. */
  void (*get)(mb_call* call, int32_t side, const char* path, mb_value* value);
  void (*set)(mb_call* call, int32_t side, const char* path, const mb_value* value);

  /* Whether the Hugging Face files have an optional form. The answer is the user's if they asked for one; else
   * whether the files hold the tensor `sign`; else what an import recorded; else `usual`. A translation may ask too,
   * about a part that the config does not mention. A sign may go on with the shape that it must have: "w [4, 2]". */
  int32_t (*has_form)(mb_call* call, const char* form, const char* sign, int32_t usual);

  /* These two return the number by which views name the tensor. */
  int32_t (*add_hf_tensor)(mb_call* call, const mb_hf_tensor* tensor);
  int32_t (*add_parameter)(mb_call* call, const mb_parameter* parameter);
  void (*add_piece)(mb_call* call, const mb_piece* piece);
  void (*add_module)(mb_call* call, const mb_module* module);

  /* Returns the number by which later ops name its result. */
  int32_t (*add_op)(mb_call* call, const mb_op* op);

  /* Megatron's parameter is Hugging Face's value plus `offset`. It is then kept in float32, and a conversion that
   * could not give a value back exactly is refused. */
  void (*set_offset)(mb_call* call, int32_t parameter, double offset);
} mb_host;

/* The rest, up to mb_lora_target, is for a plugin's own ops. T counts packed tokens, and H the heads of the result. */

enum { MB_F32 = 0, MB_BF16 = 1 };

/* A view [rows, heads, width], contiguous along its width. One that is left out has the width 0. It never grows. */
typedef struct mb_tensor {
  void* data;
  int32_t dtype;
  int64_t rows, heads, width;
  int64_t row_stride, head_stride; /* in elements */
} mb_tensor;

/* out = scale * a b, or that added to out. Each is a matrix, with one head, in either dtype. */
typedef struct mb_product {
  size_t struct_size;
  mb_tensor a, b, out;
  int32_t transpose_a, transpose_b, accumulate;
  int32_t precision; /* with MB_BF16, factors in float32 may be rounded to it */
  double scale;
} mb_product;

/* One pass of an op, on this rank's heads. While the host plans, the sizes are the largest and no data may be read. */
typedef struct mb_run mb_run;
struct mb_run {
  size_t struct_size;
  const mb_tensor* inputs;     /* [T, heads, width] in the run's dtype. Each has H heads, or a divisor of H. */
  const mb_tensor* parameters; /* float32 [1, H, width] */
  int32_t option_count;
  const mb_option* options;

  /* Document d is the tokens offsets[d] to offsets[d + 1], which may be none. The offsets are on the device. */
  const int32_t* offsets;
  int64_t documents, longest;

  mb_tensor result; /* only in the forward pass */
  mb_tensor saved;  /* float32 [T, H, saved_width], from the forward pass to the backward one; left out without one */
  mb_tensor state;  /* float32 [documents, H, state_width], zero at first and updated in place; only in generation */

  int32_t backward;
  mb_tensor result_gradient;
  const mb_tensor* input_gradients;     /* overwritten */
  const mb_tensor* parameter_gradients; /* added to; left out for a parameter that is not trained */

  void* workspace; /* aligned to 256 bytes, with any content */
  void* stream;    /* MB_CUDA: the cudaStream_t to queue all work on */

  /* MB_CPU: `parallel` calls task(data, index, thread) for each index below `count`, and returns when all are done.
   * `multiply` runs on the calling thread, whose number it takes; outside a task that is 0. */
  int32_t threads;
  void (*parallel)(const mb_run* run, int64_t count, void (*task)(void* data, int64_t index, int32_t thread),
                   void* data);
  void (*multiply)(const mb_run* run, int32_t thread, const mb_product* product);
  void* host;
};

/* For each head of the result. The host gives it zeroed, but for its size. */
typedef struct mb_op_sizes {
  size_t struct_size;
  int64_t result_width, saved_width, state_width;
  double multiplications; /* for a token in the forward pass; only for the log */
} mb_op_sizes;

/* The reference is the op's plain formula, on the host. An emulator runs the GPU kernel's source on the host. */
enum { MB_REFERENCE = 0, MB_CPU, MB_CUDA, MB_EMULATOR };

/* Functions of ops return null, or a message that stays valid until the thread's next call. Any number of threads may
 * call them at once. */
typedef struct mb_kernel {
  size_t struct_size;
  int32_t device;
  size_t (*workspace_bytes)(void* user, const mb_run* run); /* also enough for fewer tokens; may be null */
  const char* (*run)(void* user, const mb_run* run);        /* both passes */
} mb_kernel;

/* How a parameter starts in pretraining. The last two are those of Mamba-2's A_log and dt_bias. */
enum { MB_START_ZERO = 0, MB_START_ONE, MB_START_NORMAL, MB_START_LOG_RATE, MB_START_TIME_STEP };

/* An op that treats each document and each head of its result alone, so that the host can share heads among ranks. */
typedef struct mb_op_definition {
  size_t struct_size;
  const char* name; /* the plugin's name, a dot, and its own */
  void* user;
  int32_t input_count;
  int32_t parameter_count;
  const int32_t* parameter_starts;

  /* The shape rule. It reads the sizes of the inputs and parameters, and the options. */
  const char* (*sizes)(void* user, const mb_run* run, mb_op_sizes* sizes);

  int32_t kernel_count;
  const mb_kernel* const* kernels; /* one must be the reference */

  int32_t case_count;
  const char* const* cases; /* for `mbridge selftest`: "documents=5,0,70 heads=2,4 widths=16,24" */
} mb_op_definition;

typedef struct mb_lora_target {
  const char* megatron_module; /* the last part of its name; for one of a vision tower, after "vision_model." */
  const char* hf_modules;      /* with commas between; one that holds several sections is named once for each */
} mb_lora_target;

typedef struct mb_architecture {
  size_t struct_size;
  const char* model_type;
  const char* hf_class;
  void* user; /* passed to the callbacks; lives as long as the library */

  /* The provider: reads the other side's settings, and writes those of the side `to`. */
  void (*translate)(void* user, mb_call* call, int32_t to);
  /* Reads Megatron's settings. Adds tensors, parameters, pieces and modules, and the ops of any forward pass. */
  void (*describe)(void* user, mb_call* call);

  int32_t lora_target_count;
  const mb_lora_target* lora_targets;
} mb_architecture;

typedef struct mb_plugin {
  size_t struct_size;
  uint32_t abi_major;
  const char* name;
  const char* version;
  int32_t architecture_count;
  const mb_architecture* const* architectures; /* where several fit a checkpoint, the first is taken */
  int32_t op_count;
  const mb_op_definition* const* ops;
} mb_plugin;

/* A plugin's one entry point. The host's table lives as long as the process. Returns null to decline the host. */
__attribute__((visibility("default"))) const mb_plugin* mb_plugin_entry(const mb_host* host);

#ifdef __cplusplus
}
#endif

#endif
