// Sizes are chosen to be awkward: around tile and warp edges, odd, empty, and with padding between rows. Widths and
// pads that are multiples of 8 take a back end's fast path in BF16, and the others its general one.
#include "core/backends/suite/suite.hpp"

namespace mbridge::suite {
namespace {

constexpr const char* in_both_dtypes[] = {
    "add tokens=37 heads=3 width=24 scale=0.5 pad=8",
    "add tokens=5 heads=2 width=13 pad=1",
    "add tokens=5 heads=2 width=12",

    "embedding tokens=131 width=72 ids=19 pad=8",
    "embedding tokens=70 width=21 ids=40 first_id=9 pad=3",
    "embedding tokens=0 width=8 ids=4",

    "linear tokens=67 inputs=136 outputs=72 bias=1 pad=8",
    "linear tokens=1 inputs=33 outputs=17 bias=1 pad=1",
    "linear tokens=130 inputs=16 outputs=88 scale=2 accumulate=1",
    "linear tokens=45 inputs=64 outputs=24 float_output=1 bias=1 frozen=1",
    "linear tokens=0 inputs=16 outputs=8 bias=1",
    "linear tokens=9 loads=0,1,131,0,64,7,0 inputs=72 outputs=136 bias=1 pad=8",
    "linear tokens=0 loads=270,3 inputs=264 outputs=16 scale=0.5 accumulate=1",
    "linear tokens=0 loads=2,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,0,5 inputs=8 outputs=8",
    "linear tokens=2 loads=5,0,66 inputs=19 outputs=35 bias=1",
    "linear tokens=6 loads=0,0 inputs=16 outputs=16 bias=1",
    "linear tokens=0 loads=40,0,3 inputs=16 outputs=72 scale=2 accumulate=1 pad=8",
    "linear tokens=1 inputs=64 outputs=42 float_output=1 frozen=1",

    "rescale tokens=37 width=72 scale=0.25 bias=1 pad=8",
    "rescale tokens=3 loads=0,1,70,0,9 width=21 bias=1 pad=1",
    "rescale tokens=0 loads=5,40 width=136",
    "dropout tokens=37 width=72 probability=0.25 pad=8",
    "dropout tokens=5 width=13 probability=0.5",

    "fp8_linear scaling=delayed tokens=144 inputs=160 outputs=48 bias=1",
    "fp8_linear scaling=current tokens=48 inputs=144 outputs=160 pad=8",
    "fp8_linear scaling=current tokens=13 inputs=21 outputs=7 bias=1",
    "fp8_linear scaling=blocks tokens=256 inputs=128 outputs=256",
    "fp8_linear scaling=blocks tokens=144 inputs=272 outputs=160",
    "fp8_linear scaling=blocks tokens=131 inputs=133 outputs=9 pad=1",
    "fp8_linear scaling=current tokens=16 inputs=32 outputs=16 deviation=1e-37 bias=1 frozen=1",
    "fp8_linear scaling=current tokens=0 inputs=32 outputs=16",

    "microscaled_linear format=mxfp8 tokens=70 inputs=136 outputs=72 bias=1 pad=8",
    "microscaled_linear format=mxfp8 tokens=13 inputs=33 outputs=7 pad=1",
    "microscaled_linear format=mxfp8 tokens=32 inputs=32 outputs=32 deviation=0",
    "microscaled_linear format=mxfp8 tokens=48 inputs=160 outputs=144 bias=1",
    "microscaled_linear format=nvfp4 tokens=70 inputs=136 outputs=72 bias=1 pad=8",
    "microscaled_linear format=nvfp4 tokens=13 inputs=33 outputs=7 pad=1",
    "microscaled_linear format=nvfp4 tokens=48 inputs=32 outputs=80 plain=1",
    "microscaled_linear format=nvfp4 tokens=32 inputs=160 outputs=96 bias=1",
    "microscaled_linear format=nvfp4 tokens=16 inputs=36 outputs=12",
    "microscaled_linear format=nvfp4 tokens=16 inputs=16 outputs=16 deviation=0",
    "microscaled_linear format=nvfp4 tokens=0 inputs=16 outputs=16",

    "norm tokens=37 width=1000 residual=1 pad=8",
    "norm tokens=9 width=2688 epsilon=0.1",
    "norm tokens=3 width=8200 residual=1",
    "norm tokens=2 width=28672 epsilon=1e-30 forward_only=1",
    "norm tokens=45 heads=7 width=128 pad=16",
    "norm tokens=21 heads=3 width=512 gate=1 epsilon=1e-5",
    "norm tokens=11 heads=2 width=27 gate=1 pad=1",
    "norm tokens=300 width=5 residual=1",
    "norm tokens=0 width=64",

    "centre tokens=37 width=1152 pad=8",
    "centre tokens=11 heads=3 width=27 pad=1",
    "centre tokens=0 width=64",

    "rope tokens=37 heads=5 width=128 pad=8",
    "rope tokens=19 heads=3 width=192 turned=64 interleaved=1",
    "rope tokens=7 heads=2 width=26 turned=22",
    "rope tokens=7 heads=2 width=10 interleaved=1 pad=1",

    "activation kind=swiglu tokens=37 width=136 pad=8",
    "activation kind=swiglu tokens=3 width=13",
    "activation kind=clamped_glu tokens=37 width=72",
    "activation kind=relu_squared tokens=37 width=72 pad=8",
    "activation kind=sigmoid_gate tokens=37 width=72 pad=8",
    "activation kind=gelu tokens=37 width=72 pad=8",
    "activation kind=gelu tokens=3 width=13",
    "activation kind=gelu_tanh tokens=37 width=72 pad=8",

    "attention documents=70,1,0,131,33,0 heads=4 kv_heads=2 width=64 pad=8",
    "attention documents=150,20 longest=512 heads=4 kv_heads=1 width=64 window=33 sinks=1",
    // The same bounds with fewer tokens: a back end may use what it prepared for the case above.
    "attention documents=3,70 longest=512 heads=4 kv_heads=1 width=64 window=33 sinks=1",
    "attention documents=72,72 heads=4 kv_heads=2 width=64 window=20 sinks=1 pad=8",
    "attention documents=5,40 heads=2 width=64 window=2147483647",
    "attention documents=1,1 heads=24 width=64 sinks=1",
    "attention documents=65,40 heads=2 width=192 value_width=128",
    "attention documents=70 heads=2 width=192 value_width=128",
    "attention documents=33,9 heads=2 width=192 value_width=128 interleaved=1",
    "attention documents=40 heads=2 width=192 value_width=128 interleaved=1",
    "attention documents=45,20 empty=300 longest=256 heads=4 kv_heads=2 width=64",
    "attention documents=129 heads=2 kv_heads=1 width=128",
    "attention documents=9,35 heads=3 kv_heads=1 width=24 value_width=16",
    "attention documents=1,34 heads=15 kv_heads=5 width=10 value_width=7 window=2 sinks=1 pad=1",
    "attention documents=70,0,33 heads=2 width=72 both_ways=1",
    "attention documents=40,40 heads=2 width=64 both_ways=1",
    "attention documents=1,1,1 earlier=200,0,31 spare=5 heads=4 kv_heads=2 width=64 sinks=1",
    "attention documents=40,0,9 earlier=150,20,0 heads=4 kv_heads=2 width=128 pad=8",
    "attention documents=0,35,3 earlier=7,300,2 spare=3 heads=2 width=64 window=20",
    "attention documents=1 longest=200 earlier=300 spare=40 heads=4 kv_heads=2 width=128",
    "attention documents=0 earlier=5 heads=2 width=64",
    "attention documents=0 heads=2 width=64",

    "route tokens=37 experts=128 top_k=8 normalize=1 balance=0.01",
    "route tokens=21 experts=160 top_k=6 groups=8 kept_groups=3 group_best=1 scale=16",
    "route tokens=21 experts=256 top_k=8 sigmoid=1 bias=1 normalize=1 groups=8 kept_groups=4 scale=2.5 balance=0.1",
    "route tokens=5 experts=3 top_k=3 sigmoid=1",

    "capacity tokens=40 experts=5 top_k=2 capacity=15 padding=3",
    "capacity tokens=600 experts=3 top_k=2 capacity=333",
    "capacity tokens=7 experts=4 top_k=1 capacity=1",

    "dispatch tokens=131 width=264 experts=5 top_k=3 addend=1 pad=8",
    "dispatch tokens=40 width=13 experts=12 top_k=6 first_expert=4 local=4 capacity=19",
    "dispatch tokens=4200 width=8 experts=3 top_k=2",
    "dispatch tokens=2 width=16 experts=9 top_k=1",
    "dispatch tokens=0 width=16 experts=2 top_k=1",

    "convolution documents=1,2,0,3,55,1,64,30 width=520 bias=1 pad=8",
    "convolution documents=33,31,60 width=13 taps=3 pad=1",
    "convolution documents=0 width=8",
    "convolution documents=33,31 empty=300 width=16",
    "convolution documents=1,2,0,3,25,2,27,64,0 width=520 bias=1 pad=8 states=both",
    "convolution documents=33,1,60 width=13 taps=3 pad=1 states=in",
    "convolution documents=70,1 width=16 taps=2 states=out",
    "convolution documents=1,1,0,2,40 width=72 bias=1 states=in_place",
    "convolution documents=0 width=8 states=both",

    "scan documents=200,1,0,55,70 heads=4 groups=2 width=64 state=128 pad=8",
    "scan documents=64,64,3 heads=3 groups=1 width=80 state=16 least_step=0.02 greatest_step=0.3",
    "scan documents=70,9 heads=2 groups=1 width=16 state=264",
    "scan documents=5,70 heads=2 groups=2 width=7 state=9 pad=1",
    "scan documents=0 heads=2 groups=1 width=8 state=8",
    "scan documents=60,9 empty=300 heads=2 groups=1 width=16 state=16",
    "scan documents=150,1,0,64,41,0 heads=4 groups=2 width=64 state=128 pad=8 states=both",
    "scan documents=63,66 heads=2 groups=1 width=80 state=136 states=both",
    "scan documents=5,70 heads=2 groups=2 width=7 state=9 pad=1 states=in",
    "scan documents=128,9 heads=2 groups=1 width=16 state=16 states=out",
    "scan documents=1,1,0,70 heads=2 groups=1 width=16 state=72 states=in_place",
    "scan documents=0 heads=2 groups=1 width=8 state=8 states=both",

    "sharded_loss tokens=9 ids=40008 cut=20000",
    "sharded_loss tokens=11 ids=37 cut=20 pad=1",
    "divergence tokens=5 ids=20008 beta=0.25",
    "divergence tokens=7 ids=37 beta=0 pad=1",
    "divergence tokens=7 ids=104 beta=1 pad=8",
    "linear_loss tokens=70 width=48 ids=520 chunk=32 pad=8",
    "linear_loss tokens=13 width=24 ids=101 frozen=1",

    "adamw count=40000 max_norm=1 step=3 others=100",
    "adamw count=1031 max_norm=1000",
    "adamw count=64 others=inf",
    "adamw count=64 others=nan max_norm=1",
};

}  // namespace

void add_in_both_dtypes(std::vector<std::string>& cases, const std::string& text) {
  for (const char* dtype : {" bf16", " fp32"}) cases.push_back(std::string(text).insert(text.find(' '), dtype));
}

std::vector<std::string> standard_cases() {
  std::vector<std::string> cases;
  for (const char* text : in_both_dtypes) add_in_both_dtypes(cases, text);
  return cases;
}

}  // namespace mbridge::suite
