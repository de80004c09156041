// ONNX's own node tests, from Debian's libonnx-testdata. tests/e2e/test_onnx_operators.py has the newer operators.

#include <fcntl.h>

#include <cmath>
#include <regex>

#include "engine/backends/cpu/backend.h"
#include "engine/graph/boundary.h"
#include "engine/runtime/executor.h"
#include "tests/support.h"
#include "worker/onnx/model_file.h"
#include "worker/onnx/operators/operators.h"

namespace traind::onnx {
namespace {

namespace fs = std::filesystem;

const fs::path kCases = "/usr/share/libonnx-testdata/data/node";

// Cases that must be refused: other types, optional outputs that no export reads, and the modes that docs/onnx.md
// names.
const std::regex kRefused(
    ".*(FLOAT16|float16|STRING|uint16|uint32|uint64).*|identity_(opt|sequence)|batchnorm.*training_mode|"
    "maxpool_with_argmax.*|bernoulli(_double|_seed)?(_expanded)?|resize_tf_crop_and_resize|scatternd_multiply|"
    "maxpool_2d_uint8|einsum_batch_diagonal|if_(opt|seq)");
// The first expect NumPy's random numbers. The others align the corners of an output of a fractional size, where
// PyTorch aligns those of the real one.
const std::regex kLeftOut("training_dropout(_default)?(_mask)?|resize_downsample_scales_.*_align_corners");
// ONNX 1.12 has no case for these. tests/e2e and tests/peer cover them.
const std::set<std::string> kWithoutCases{"Attention",
                                          "Bernoulli",
                                          "Expm1",
                                          "Gelu",
                                          "GroupNormalization",
                                          "Log1p",
                                          "LpNormalization",
                                          "Mish",
                                          "RMSNormalization",
                                          "RandomNormal",
                                          "RandomNormalLike",
                                          "RandomUniform",
                                          "RandomUniformLike",
                                          "RotaryEmbedding",
                                          "SequenceAt",
                                          "SplitToSequence",
                                          "Swish"};

pb::TensorProto read_tensor(const fs::path& folder, std::string_view kind, size_t index) {
  pb::TensorProto tensor;
  tensor.ParseFromString(
      File::open(folder / fmt::format("test_data_set_0/{}_{}.pb", kind, index), O_RDONLY).read_all());
  return tensor;
}

// The inputs are the engine's, unless they are settings or, with `folds_integers`, not floats.
std::vector<Numbers> run_case(const fs::path& folder, const std::shared_ptr<const ModelFile>& file,
                              bool folds_integers) {
  const Module module = read_module(file);
  Graph graph;
  StateTable table;
  Network network{graph, table, Mode::kEvaluation};
  Tensors inputs;
  std::map<std::string, std::vector<float>> fed;
  for (const Input& port : module.inputs) {
    const pb::TensorProto tensor = read_tensor(folder, "input", inputs.size());
    const Shape shape = shape_of(tensor);
    const bool is_folded = folds_integers && port.element != Element::kFloat;
    if (is_folded || module.settings.contains(port.name) || shape.count() == 0) {
      inputs.push_back(file->constant(tensor));
      continue;
    }
    fed[port.name] = file->floats(tensor);
    inputs.push_back(
        Tensor::stored_as(input(graph, port.name, {DType::kF32, shape}), natural_order(shape.rank()), port.element));
  }
  Importer importer(module, network);
  const Tensors outputs = importer.run(inputs);
  for (size_t index = 0; index < outputs.size(); ++index) {
    const Tensor& tensor = outputs[index];
    EXPECT_EQ(to_string(tensor.shape()), to_string(shape_of(read_tensor(folder, "output", index))));
    if (!tensor.is_constant())
      output(fmt::format("output {}", index), tensor.as(Element::kFloat).arranged(natural_order(tensor.rank())));
  }

  const std::unique_ptr<Backend> backend = make_cpu_backend();
  const ProgramPlan plan = make_plan(graph, *backend);
  Allocator allocator(*backend);
  State state(allocator, table);
  state.initialize(0);
  Arena arena(allocator);
  arena.reserve(plan.arena_bytes);
  Executor executor(plan, state, arena);
  for (const auto& [name, values] : fed) executor.write(name, std::as_bytes(std::span(values)));
  executor.run();
  std::vector<Numbers> results;
  for (const Tensor& tensor : outputs) {
    std::vector<float> values(tensor.is_constant() ? 0 : tensor.shape().count());
    if (!values.empty())
      executor.read(fmt::format("output {}", results.size()), std::as_writable_bytes(std::span(values)));
    results.push_back(tensor.is_constant() ? tensor.numbers() : Numbers(values.begin(), values.end()));
  }
  return results;
}

void expect_close(const Numbers& found, const Numbers& expected) {
  ASSERT_EQ(found.size(), expected.size());
  for (size_t index = 0; index < found.size(); ++index) {
    if (found[index] == expected[index] || (std::isnan(found[index]) && std::isnan(expected[index]))) continue;
    ASSERT_NEAR(found[index], expected[index], 1e-6 + 1e-3 * std::abs(expected[index])) << "element " << index;
  }
}

TEST(OnnxNodes, EverySupportedOperatorGivesWhatOnnxExpects) {
  std::set<std::string> covered = kWithoutCases;
  int passed = 0;
  for (const fs::path& folder : std::set<fs::path>(fs::directory_iterator(kCases), {})) {
    const auto file = std::make_shared<const ModelFile>(DataRoots({folder}), folder / "model.onnx");
    const auto& nodes = file->proto().graph().node();
    const auto is_supported = [](const pb::NodeProto& node) {
      return is_standard(node.domain()) && (node.op_type() == "If" || find_operator(node.op_type()) != nullptr);
    };
    const std::string name = folder.filename().string().substr(std::size("test"));
    if (!std::ranges::all_of(nodes, is_supported) || std::regex_match(name, kLeftOut)) continue;
    SCOPED_TRACE(name);
    try {
      const auto is_float = [](const pb::ValueInfoProto& port) {
        return element_of(port.type().tensor_type().elem_type()) == Element::kFloat;
      };
      for (const bool folds_integers : {true, false}) {
        const std::vector<Numbers> results = run_case(folder, file, folds_integers);
        for (size_t index = 0; index < results.size(); ++index) {
          expect_close(results[index], file->constant(read_tensor(folder, "output", index)).numbers());
        }
        if (std::ranges::all_of(file->proto().graph().input(), is_float) || name == "nonzero_example") break;
      }
      ++passed;
      for (const pb::NodeProto& node : nodes) covered.insert(node.op_type());
    } catch (const Error& error) {
      EXPECT_TRUE(std::regex_match(name, kRefused)) << error.what();
    }
  }
  for (const auto& [type, rule] : operators()) EXPECT_TRUE(covered.contains(std::string(type))) << type;
  fmt::print("{} cases pass, for {} operators\n", passed, operators().size());
}

TEST(OnnxNodes, TheManualListsEveryOperator) {
  const std::string manual = File::open(fs::path(TRAIND_SOURCE_DIR) / "docs/onnx.md", O_RDONLY).read_all();
  for (const auto& [type, rule] : operators()) {
    EXPECT_TRUE(std::regex_search(manual, std::regex(fmt::format(" {}[, ]", type)))) << type;
  }
}

}  // namespace
}  // namespace traind::onnx
