// Runs the engines that manifest.json describes, as if they were one. It needs C++17, TensorRT 8.6 or later, and CUDA.
//
//     buildprof::Chain chain(*runtime, "run");
//     chain.setInputShape("x", shape);
//     chain.setTensorAddress("x", x);
//     chain.setTensorAddress("y", y);
//     chain.enqueueV3(stream);
//
// Whatever goes wrong throws buildprof::Error. This follows buildprof_runtime.py call for call: change both together.
#pragma once

#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// TensorRT-RTX counts from 1, and has the newest API.
#define BUILDPROF_TENSORRT_FROM(major, minor) \
    (NV_TENSORRT_MAJOR < 8 || NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR >= (major) * 100 + (minor))

namespace buildprof {

// The message names the file or the tensor that is at fault. TensorRT's own reason goes to the runtime's logger.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

struct Options {
    bool cudaGraph = true;
    bool verify = true;  // turn it off for engines that you have built again yourself
};

namespace detail {

using Shape = std::vector<int64_t>;
using Names = std::vector<std::string>;

inline void check(cudaError_t code, char const* call) {
    if (code != cudaSuccess) throw Error(std::string("CUDA's ") + call + " failed: " + cudaGetErrorString(code));
}

template <class Container, class Item>
bool contains(Container const& items, Item const& item) {
    return std::find(items.begin(), items.end(), item) != items.end();
}

// As much of JSON as a manifest uses. What is absent reads as empty.
struct Json {
    std::string text;  // of a string, a number, true, false or null
    Names keys;
    std::vector<Json> items;

    Json const& operator[](std::string const& key) const {
        static Json const absent;
        auto const found = std::find(keys.begin(), keys.end(), key);
        return found == keys.end() ? absent : items[static_cast<size_t>(found - keys.begin())];
    }

    int64_t integer() const {
        int64_t value = 0;
        auto const result = std::from_chars(text.data(), text.data() + text.size(), value);
        if (result.ec != std::errc()) throw Error("manifest.json is damaged ('" + text + "' is not a number)");
        return value;
    }

    static Json parse(std::string_view& rest, int depth = 0) {
        Json value;
        char const first = peek(rest);
        if (depth > 32) throw damaged();
        if (first == '"') {
            value.text = quoted(rest);
        } else if (first == '{' || first == '[') {
            char const last = first == '{' ? '}' : ']';
            for (rest.remove_prefix(1); peek(rest) != last;) {
                if (!value.items.empty()) skip(rest, ',');
                if (first == '{') {
                    value.keys.push_back(quoted(rest));
                    skip(rest, ':');
                }
                value.items.push_back(parse(rest, depth + 1));
            }
            rest.remove_prefix(1);
        } else {
            value.text = std::string(rest.substr(0, rest.find_first_of(",]} \t\r\n")));
            if (value.text.empty()) throw damaged();
            rest.remove_prefix(value.text.size());
        }
        return value;
    }

private:
    static Error damaged() { return Error("manifest.json is damaged: copy it again"); }

    static char take(std::string_view& rest) {
        if (rest.empty()) throw damaged();
        char const next = rest[0];
        rest.remove_prefix(1);
        return next;
    }

    static char peek(std::string_view& rest) {
        size_t const start = rest.find_first_not_of(" \t\r\n");
        if (start == rest.npos) throw damaged();
        rest.remove_prefix(start);
        return rest[0];
    }

    static void skip(std::string_view& rest, char wanted) {
        if (peek(rest) != wanted) throw damaged();
        rest.remove_prefix(1);
    }

    static uint32_t hex(std::string_view& rest) {
        uint32_t code = 0;
        if (rest.size() < 4 || std::from_chars(rest.data(), rest.data() + 4, code, 16).ptr != rest.data() + 4)
            throw damaged();
        rest.remove_prefix(4);
        return code;
    }

    static std::string quoted(std::string_view& rest) {
        std::string result;
        skip(rest, '"');
        for (char next = take(rest); next != '"'; next = take(rest)) {
            if (next != '\\') {
                result += next;
            } else if ((next = take(rest)) != 'u') {
                size_t const at = std::string_view("bfnrt").find(next);
                result += at == rest.npos ? next : "\b\f\n\r\t"[at];
            } else {
                uint32_t code = hex(rest);
                if (code >> 10 == 0x36 && rest.substr(0, 2) == "\\u") {  // a surrogate pair
                    rest.remove_prefix(2);
                    code = 0x10000 + ((code & 0x3FF) << 10) + (hex(rest) & 0x3FF);
                }
                int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);  // bytes of UTF-8
                result += static_cast<char>(more ? (0xFF80u >> more) | (code >> (6 * more)) : code);
                while (more--) result += static_cast<char>(0x80 | ((code >> (6 * more)) & 0x3F));
            }
        }
        return result;
    }
};

// zlib's, eight bytes at a time.
inline uint32_t checksum(std::vector<char> const& content) {
    static auto const tables = [] {
        std::array<uint32_t, 8 * 256> made{};
        for (uint32_t at = 0; at < made.size(); ++at) {
            made[at] = at < 256 ? at : made[at - 256];
            for (int bit = 0; bit < 8; ++bit) made[at] = (made[at] >> 1) ^ (made[at] & 1 ? 0xEDB88320 : 0);
        }
        return made;
    }();
    uint32_t crc = ~0u;
    size_t at = 0;
    for (uint64_t word = 0; at + 8 <= content.size(); at += 8) {
        std::memcpy(&word, &content[at], 8);
        word ^= std::exchange(crc, 0u);
        for (size_t byte = 0; byte < 8; ++byte) crc ^= tables[(7 - byte) * 256 + ((word >> (8 * byte)) & 0xFF)];
    }
    for (; at < content.size(); ++at) crc = (crc >> 8) ^ tables[(crc ^ static_cast<uint8_t>(content[at])) & 0xFF];
    return ~crc;
}

// `name` is UTF-8, and `stamp` may be empty.
inline std::vector<char> readFile(std::filesystem::path const& folder, std::string const& name, Json const& stamp) {
#ifdef __cpp_char8_t
    std::filesystem::path const relative(std::u8string(name.begin(), name.end()));
#else
    auto const relative = std::filesystem::u8path(name);
#endif
    if (relative.has_root_path() || contains(relative, ".."))
        throw Error("manifest.json names '" + name + "', which is outside its folder");
    std::error_code failure;
    auto const size = std::filesystem::file_size(folder / relative, failure);
    if (failure) throw Error(name + " is missing from " + folder.string() + ": copy it from the run folder");
    std::vector<char> content(static_cast<size_t>(size));
    if (!std::ifstream(folder / relative, std::ios::binary).read(content.data(), static_cast<std::streamsize>(size)))
        throw Error(name + " cannot be read");
    if (stamp.items.empty()) return content;
    std::string const remedy = ": copy it again, or turn `verify` off if you rebuilt it";
    if (static_cast<int64_t>(size) < stamp["bytes"].integer())
        throw Error(name + " is cut short, or is another file (" + std::to_string(size) + " bytes of " +
                    stamp["bytes"].text + ")" + remedy);
    if (checksum(content) != stamp["crc32"].integer())
        throw Error(name + " is not the file that manifest.json describes" + remedy);
    return content;
}

inline Shape shapeOf(nvinfer1::Dims const& dims) { return Shape(dims.d, dims.d + (std::max)(dims.nbDims, 0)); }

inline nvinfer1::Dims dimsOf(Shape const& shape) {
    nvinfer1::Dims dims{};
    for (int64_t size : shape) dims.d[dims.nbDims++] = static_cast<std::decay_t<decltype(dims.d[0])>>(size);
    return dims;
}

inline std::string textOf(Shape const& shape) {
    std::string text;
    for (int64_t size : shape) text += (text.empty() ? "" : "x") + std::to_string(size);
    return text.empty() ? "a scalar" : text;
}

inline size_t bytesOf(Shape const& shape, nvinfer1::DataType type) {
    // By number, since older headers lack the names: FLOAT HALF INT8 INT32 BOOL UINT8 FP8 BF16 INT64 INT4 FP4 E8M0
    static constexpr std::array<size_t, 12> kBits{32, 16, 8, 32, 8, 8, 8, 16, 64, 4, 4, 8};
    size_t bits = kBits.at(static_cast<size_t>(type));
    for (int64_t size : shape) bits *= static_cast<size_t>((std::max)(size, int64_t{0}));
    return (bits + 7) / 8;
}

template <auto destroy>
struct Deleter {
    template <class Handle>
    void operator()(Handle handle) const { destroy(handle); }
};
template <class Handle, auto destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<destroy>>;
struct Free {
    void operator()(void* address) const { cudaFree(address); }
};
using Memory = std::unique_ptr<void, Free>;

inline Memory allocate(size_t bytes) {
    void* address = nullptr;
    check(cudaMalloc(&address, (std::max)(bytes, size_t{1})), "cudaMalloc");  // an empty tensor needs an address too
    return Memory(address);
}

inline void waitFor(cudaStream_t stream) { check(cudaStreamSynchronize(stream), "cudaStreamSynchronize"); }

inline void copyAndWait(void* target, void const* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    if (bytes) check(cudaMemcpyAsync(target, source, bytes, kind, stream), "cudaMemcpyAsync");
    waitFor(stream);
}

// One named tensor. It is copied between GPU and host only when someone reads it on the other side.
class Slot final : public nvinfer1::IOutputAllocator {
public:
    Shape shape;
    nvinfer1::DataType type{};
    Memory own;
    void* borrowed = nullptr;  // the caller's GPU memory, which is used in place of that

    size_t bytes() const { return bytesOf(shape, type); }
    void* address() { return writtenOnHost_ ? hostAddress() : device_; }

    void* toBeWritten(bool onHost) {
        validOnHost_ = writtenOnHost_ = onHost;
        validOnDevice_ = !onHost;
        return onHost ? hostAddress() : reserve(bytes());
    }

    void* toBeWrittenOver(Slot& other, cudaStream_t stream) {
        validOnHost_ = false;
        validOnDevice_ = true;
        return device_ = other.toBeRead(false, stream);
    }

    void* toBeRead(bool onHost, cudaStream_t stream) {
        if (onHost && !validOnHost_) copyAndWait(hostAddress(), device_, bytes(), cudaMemcpyDeviceToHost, stream);
        if (!onHost && !validOnDevice_)
            copyAndWait(reserve(bytes()), hostAddress(), bytes(), cudaMemcpyHostToDevice, stream);
        (onHost ? validOnHost_ : validOnDevice_) = true;
        return onHost ? hostAddress() : device_;
    }

    // For an output whose size depends on the data, such as NonZero's.
#if BUILDPROF_TENSORRT_FROM(10, 0)
    void* reallocateOutputAsync(char const*, void*, uint64_t size, uint64_t, cudaStream_t) noexcept override {
#else
    void* reallocateOutput(char const*, void*, uint64_t size, uint64_t) noexcept override {
#endif
        try {
            return reserve(static_cast<size_t>(size));
        } catch (std::exception const&) {
            return nullptr;
        }
    }

    void notifyShape(char const*, nvinfer1::Dims const& dims) noexcept override { shape = shapeOf(dims); }

private:
    void* reserve(size_t size) {
        if (!borrowed && (!own || size > capacity_)) {
            own.reset();
            own = allocate(capacity_ = size);
        }
        return device_ = borrowed ? borrowed : own.get();
    }

    void* hostAddress() {
        if (host_.size() * 8 < bytes() + 1) host_.resize(bytes() / 8 + 1);
        return host_.data();
    }

    size_t capacity_ = 0;
    void* device_ = nullptr;
    std::vector<int64_t> host_;
    bool validOnHost_ = false, validOnDevice_ = false, writtenOnHost_ = false;
};

using Slots = std::map<std::string, Slot>;

struct Binding {
    std::string name, tensor;  // in the engine, and in the chain
    nvinfer1::DataType type{};
    Shape declared;
    bool onHost = false, isShape = false, hasAllocator = false;
    std::string writtenOver;  // the input in whose memory this output has to lie, such as a KV cache
    Json profiles;
};

// One piece of a chain: an engine, with its bindings joined to the chain's tensors.
class Stage {
public:
    std::vector<Binding> inputs, outputs;
    bool takesDataSizes = false;  // which an earlier engine computes from the data

    Stage(nvinfer1::ICudaEngine* engine, Json const& piece) : engine_(engine), name_(piece["engine"].text) {
#if BUILDPROF_TENSORRT_FROM(10, 0)
        if (engine) context_.reset(engine->createExecutionContext(nvinfer1::ExecutionContextAllocationStrategy::kUSER_MANAGED));
#else
        if (engine) context_.reset(engine->createExecutionContextWithoutDeviceMemory());
#endif
        if (!context_) throw refusal("does not load in this TensorRT on this GPU");
        takesDataSizes = !piece["data_sizes"].items.empty();
        std::map<std::string, Json const*> described;
        for (char const* side : {"inputs", "outputs", "weights"})
            for (Json const& item : piece[side].items) described[item["name"].text] = &item;
        auto const tensorOf = [&](std::string const& name) {
            if (!described.count(name)) throw refusal("has a binding '" + name + "', which manifest.json does not");
            return (*described[name])["tensor"].text.empty() ? name : (*described[name])["tensor"].text;
        };
        for (int32_t index = 0; index < engine->getNbIOTensors(); ++index) {
            char const* const name = engine->getIOTensorName(index);
            Binding binding;
            binding.name = name;
            binding.tensor = tensorOf(name);
            if (!(*described[name])["file"].text.empty()) continue;  // a weight
            if (engine->getTensorFormat(name) != nvinfer1::TensorFormat::kLINEAR)
                throw refusal("has the binding '" + binding.name + "' in a vectorized format");
            bool const isInput = engine->getTensorIOMode(name) == nvinfer1::TensorIOMode::kINPUT;
            binding.type = engine->getTensorDataType(name);
            binding.declared = shapeOf(engine->getTensorShape(name));
            binding.onHost = engine->getTensorLocation(name) == nvinfer1::TensorLocation::kHOST;
            binding.isShape = isInput && engine->isShapeInferenceIO(name);
            if (binding.isShape) binding.profiles = (*described[name])["profiles"];
            if (!piece["in_place"][name].text.empty()) binding.writtenOver = tensorOf(piece["in_place"][name].text);
            (isInput ? inputs : outputs).push_back(std::move(binding));
        }
    }

    void addWeight(Json const& weight, std::vector<char> const& file, cudaStream_t stream) {
        auto const offset = static_cast<size_t>(weight["offset"].integer());
        auto const bytes = static_cast<size_t>(weight["bytes"].integer());
        if (offset > file.size() || bytes > file.size() - offset) throw Error(weight["file"].text + " is cut short");
        weights_.emplace_back(weight["name"].text, allocate(bytes));
        copyAndWait(weights_.back().second.get(), file.data() + offset, bytes, cudaMemcpyHostToDevice, stream);
    }

#if BUILDPROF_TENSORRT_FROM(10, 1)
    size_t scratchBytes() const { return static_cast<size_t>(engine_->getDeviceMemorySizeV2()); }
    void useScratch(void* address, size_t size) { context_->setDeviceMemoryV2(address, static_cast<int64_t>(size)); }
#else
    size_t scratchBytes() const { return engine_->getDeviceMemorySize(); }
    void useScratch(void* address, size_t) { context_->setDeviceMemory(address); }
#endif

    // Of the inputs as they are now, and so of the outputs. False if one of those depends on the data.
    bool setShapes(Slots& slots, cudaStream_t stream) {
        int32_t const profile = profileFor(slots, stream);
        if (profile != context_->getOptimizationProfile()) context_->setOptimizationProfileAsync(profile, stream);
        for (Binding const& input : inputs) {
            Slot& slot = slots[input.tensor];
            if (slot.type != input.type) throw refusal("is handed '" + input.tensor + "' in another type than its own");
            if (contains(input.declared, -1) && !context_->setInputShape(input.name.c_str(), dimsOf(slot.shape)))
                throw refusal("does not take '" + input.tensor + "' as " + textOf(slot.shape));
            if (input.onHost || input.isShape) setAddress(input, slot.toBeRead(input.onHost, stream));
        }
        bool known = true;
        for (Binding const& output : outputs) {
            Slot& slot = slots[output.tensor];
            auto const dims = output.writtenOver.empty() ? context_->getTensorShape(output.name.c_str())
                                                         : dimsOf(slots[output.writtenOver].shape);
            if (dims.nbDims < 0) throw refusal("cannot run on these shapes together");
            slot.shape = shapeOf(dims);
            slot.type = output.type;
            known = known && !contains(slot.shape, -1);
        }
        return known;
    }

    // Give the engine its inputs, and room for its outputs.
    void setAddresses(Slots& slots, cudaStream_t stream) {
        for (auto const& [name, memory] : weights_) context_->setTensorAddress(name.c_str(), memory.get());
        for (Binding const& input : inputs) setAddress(input, slots[input.tensor].toBeRead(input.onHost, stream));
        for (Binding& output : outputs) {
            Slot& slot = slots[output.tensor];
            if (!output.writtenOver.empty()) {
                void* const address = slot.toBeWrittenOver(slots[output.writtenOver], stream);
                if (slot.borrowed && slot.borrowed != address)
                    throw Error("'" + output.tensor + "' updates '" + output.writtenOver +
                                "' in place: give it that address, or none");
                setAddress(output, address);
                continue;
            }
            if (contains(slot.shape, -1) && !std::exchange(output.hasAllocator, true))
                context_->setOutputAllocator(output.name.c_str(), &slot);
            if (output.hasAllocator && slot.borrowed)
                throw Error("the size of '" + output.tensor + "' depends on the data: ask for its address, and set none");
            void* const address = slot.toBeWritten(output.onHost);
            if (!output.hasAllocator) setAddress(output, address);
        }
    }

    void enqueue(cudaStream_t stream) {
        if (!context_->enqueueV3(stream)) throw refusal("failed to run");
    }

    bool anyOutput(bool Binding::*trait) const {
        return std::any_of(outputs.begin(), outputs.end(), [&](Binding const& output) { return output.*trait; });
    }

private:
    Error refusal(std::string const& problem) const { return Error(name_ + " " + problem); }

    void setAddress(Binding const& binding, void* address) {
        if (!context_->setTensorAddress(binding.name.c_str(), address))
            throw refusal("does not take the address of '" + binding.tensor + "'");
    }

    int32_t profileFor(Slots& slots, cudaStream_t stream) const {
        std::string misfits;
        for (int32_t profile = 0; profile < engine_->getNbOptimizationProfiles(); ++profile) {
            std::string found;
            for (Binding const& input : inputs)
                if (found.empty()) found = misfit(input, slots[input.tensor], profile, stream);
            if (found.empty()) return profile;
            misfits += (misfits.empty() ? "" : "; or ") + found;
        }
        throw refusal("takes " + misfits);
    }

    std::string misfit(Binding const& input, Slot& slot, int32_t profile, cudaStream_t stream) const {
        Shape low = input.declared, high = low, given = slot.shape;
        if (input.isShape) {
            // The call that gives these ranges differs in each version. With one profile, TensorRT's own check will do.
            auto const at = static_cast<size_t>(profile);
            if (engine_->getNbOptimizationProfiles() == 1 || at >= input.profiles.items.size()) return "";
            low = high = {};
            for (Json const& size : input.profiles.items[at]["min"].items) low.push_back(size.integer());
            for (Json const& size : input.profiles.items[at]["max"].items) high.push_back(size.integer());
            void const* const values = slot.toBeRead(true, stream);
            if (slot.type == nvinfer1::DataType::kINT32)
                given.assign(static_cast<int32_t const*>(values), static_cast<int32_t const*>(values) + slot.bytes() / 4);
            else
                given.assign(static_cast<int64_t const*>(values), static_cast<int64_t const*>(values) + slot.bytes() / 8);
        } else if (contains(low, -1)) {
            low = shapeOf(engine_->getProfileShape(input.name.c_str(), profile, nvinfer1::OptProfileSelector::kMIN));
            high = shapeOf(engine_->getProfileShape(input.name.c_str(), profile, nvinfer1::OptProfileSelector::kMAX));
        }
        bool fits = given.size() == low.size() && given.size() == high.size();
        for (size_t at = 0; fits && at < given.size(); ++at) fits = low[at] <= given[at] && given[at] <= high[at];
        if (fits) return "";
        auto const allowed = low == high ? "as " + textOf(low) : "from " + textOf(low) + " to " + textOf(high);
        return "'" + input.tensor + "' " + allowed + ", not " + textOf(given);
    }

    nvinfer1::ICudaEngine* engine_;
    std::string name_;
    std::vector<std::pair<std::string, Memory>> weights_;
    std::unique_ptr<nvinfer1::IExecutionContext> context_;
};

}  // namespace detail

// One engine or several, one into the next. Like an execution context, it serves one thread at a time, on the GPU that
// was current when it was made. `runtime` must outlive it, and any plugins must be loaded first.
class Chain {
public:
    Chain(nvinfer1::IRuntime& runtime, std::filesystem::path const& folder, Options options = {})
        : wantsGraph_(options.cudaGraph) {
        using namespace detail;
        auto const content = readFile(folder, "manifest.json", {});
        std::string_view text(content.data(), content.size());
        Json const manifest = Json::parse(text), unverified{};
        if (!manifest["schema"].text.empty() && manifest["schema"].integer() > 2)
            throw Error("manifest.json is newer than this runtime: use the one that came with it");
        if (manifest["pieces"].items.empty()) throw Error("manifest.json is damaged (it has no pieces): copy it again");
        auto const read = [&](std::string const& name) {
            return readFile(folder, name, options.verify ? manifest["files"][name] : unverified);
        };
        cudaStream_t stream = nullptr;
        check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
        ownStream_.reset(stream);
        cudaEvent_t event = nullptr;
        check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreateWithFlags");
        lastRun_.reset(event);

        size_t scratchBytes = 1;
        for (Json const& piece : manifest["pieces"].items) {
            auto& engine = engines_[piece["engine"].text];
            if (!engine) engine.reset(loaded(runtime, read(piece["engine"].text)));
            Stage& stage = stages_.emplace_back(engine.get(), piece);
            std::map<std::string, std::vector<char>> files;
            for (Json const& weight : piece["weights"].items) {
                if (!files.count(weight["file"].text)) files[weight["file"].text] = read(weight["file"].text);
                stage.addWeight(weight, files[weight["file"].text], stream);
            }
            scratchBytes = (std::max)(scratchBytes, stage.scratchBytes());
        }
        // The pieces run one after another on one stream, so one scratch buffer serves them all.
        scratch_ = allocate(scratchBytes);
        for (Stage& stage : stages_) stage.useScratch(scratch_.get(), scratchBytes);
        findInputsAndOutputs(manifest);
    }

    Chain(Chain const&) = delete;
    Chain& operator=(Chain const&) = delete;
    ~Chain() { cudaEventSynchronize(lastRun_.get()); }

    int32_t getNbIOTensors() const { return static_cast<int32_t>(names_.size()); }
    char const* getIOTensorName(int32_t index) const { return names_.at(static_cast<size_t>(index)).c_str(); }
    nvinfer1::DataType getTensorDataType(char const* name) const { return tensors_.at(known(name)).type; }
    bool usesCudaGraph() const { return graph_ != nullptr; }

    nvinfer1::TensorIOMode getTensorIOMode(char const* name) const {
        return tensors_.at(known(name)).isInput ? nvinfer1::TensorIOMode::kINPUT : nvinfer1::TensorIOMode::kOUTPUT;
    }

    nvinfer1::TensorLocation getTensorLocation(char const* name) const {
        return tensors_.at(known(name)).onHost ? nvinfer1::TensorLocation::kHOST : nvinfer1::TensorLocation::kDEVICE;
    }

    bool setInputShape(char const* name, nvinfer1::Dims const& dims) {
        if (unused_.count(name)) return true;
        Tensor& tensor = tensors_.at(known(name));
        if (!tensor.isInput) throw Error("there is no input '" + std::string(name) + "'");
        if (std::exchange(tensor.shape, detail::shapeOf(dims)) != detail::shapeOf(dims)) isBound_ = isShaped_ = false;
        return true;
    }

    // An empty tensor needs none. An output that has none lies in the chain's own memory until the next run.
    bool setTensorAddress(char const* name, void* address) {
        if (!unused_.count(name) && std::exchange(tensors_.at(known(name)).address, address) != address) isBound_ = false;
        return true;
    }

    bool setInputTensorAddress(char const* name, void const* address) {
        return setTensorAddress(name, const_cast<void*>(address));
    }

    bool setOutputTensorAddress(char const* name, void* address) { return setTensorAddress(name, address); }

    // The one that was set, or else where the last run left that output.
    void const* getTensorAddress(char const* name) {
        void const* const address = tensors_.at(known(name)).address;
        return address ? address : slots_[name].address();
    }

    // For the input shapes that are set. A size that depends on the data is -1 until the chain has run.
    nvinfer1::Dims getTensorShape(char const* name) {
        if (Tensor const& tensor = tensors_.at(known(name)); tensor.isInput) return detail::dimsOf(tensor.shape);
        readHostInputs();
        if (!isShaped_) {
            isBound_ = false;
            inferShapes();
            isShaped_ = true;
        }
        return detail::dimsOf(slots_[name].shape);
    }

    // With new shapes or addresses it may wait for the stream, as sizes pass from one engine to the next.
    bool enqueueV3(cudaStream_t stream) {
        struct Mark {  // also after a failure, which may leave work on the stream
            cudaEvent_t event;
            cudaStream_t on;
            ~Mark() { cudaEventRecord(event, on); }
        } const mark{lastRun_.get(), stream};
        readHostInputs();
        if (isBound_) {
            runAsBound(stream);
        } else {
            isShaped_ = false;
            graph_.reset();
            borrowMemory();
            bool repeatable = true;  // whether equal input shapes mean equal shapes throughout
            for (detail::Stage& stage : stages_) {
                stage.setShapes(slots_, stream);
                stage.setAddresses(slots_, stream);
                stage.enqueue(stream);
                bool const allocates = stage.anyOutput(&detail::Binding::hasAllocator);
                if (allocates || stage.anyOutput(&detail::Binding::onHost)) detail::waitFor(stream);
                repeatable = repeatable && !allocates && !stage.takesDataSizes;
            }
            isShaped_ = true;
            isBound_ = repeatable;
            willCapture_ = wantsGraph_;
        }
        for (auto const& [name, tensor] : tensors_) {
            if (tensor.isInput || !tensor.onHost || !tensor.address) continue;
            detail::waitFor(stream);
            std::memcpy(tensor.address, slots_[name].address(), slots_[name].bytes());
        }
        return true;
    }

private:
    // An input or output of the model, as the caller set it.
    struct Tensor {
        bool isInput = false, onHost = false;
        nvinfer1::DataType type{};
        detail::Shape shape;
        void* address = nullptr;
        std::string hostValues;
    };

    nvinfer1::ICudaEngine* loaded(nvinfer1::IRuntime& runtime, std::vector<char> const& plan) {
        nvinfer1::ICudaEngine* const engine = runtime.deserializeCudaEngine(plan.data(), plan.size());
#if BUILDPROF_TENSORRT_FROM(10, 1)
        // With no budget, an engine that was built to stream its weights loads them all.
        if (engine && engine->getStreamableWeightsSize() > 0) {
            int64_t const budget = engine->getWeightStreamingAutomaticBudget();
            engine->setWeightStreamingBudgetV2(budget);
            wantsGraph_ = wantsGraph_ && budget >= engine->getStreamableWeightsSize();  // streaming cannot be captured
        }
#endif
        return engine;
    }

    void findInputsAndOutputs(detail::Json const& manifest) {
        std::map<std::string, std::pair<detail::Binding const*, size_t>> written;  // and by which stage
        for (size_t at = 0; at < stages_.size(); ++at) {
            for (detail::Binding const& input : stages_[at].inputs) {
                if (auto const source = written.find(input.tensor); source != written.end()) {
                    if (input.isShape) stagesThatGiveSizes_ = (std::max)(stagesThatGiveSizes_, source->second.second + 1);
                    continue;
                }
                if (!tensors_.count(input.tensor)) {
                    names_.push_back(input.tensor);
                    tensors_[input.tensor] = {true, false, input.type, input.declared, nullptr, ""};
                }
                tensors_[input.tensor].onHost |= input.onHost;
            }
            for (detail::Binding const& output : stages_[at].outputs) written[output.tensor] = {&output, at};
        }
        for (detail::Json const& output : manifest["outputs"].items) {
            std::string const& name = output["name"].text;
            if (tensors_.count(name)) continue;
            if (!written.count(name)) throw Error("no engine gives the output '" + name + "'");
            names_.push_back(name);
            tensors_[name] = {false, written[name].first->onHost, written[name].first->type, {}, nullptr, ""};
        }
        for (detail::Json const& name : manifest["unused_inputs"].items) unused_.insert(name.text);
    }

    std::string known(std::string name) const {
        if (!tensors_.count(name)) throw Error("there is no input or output '" + name + "'");
        return name;
    }

    static size_t bytesOfInput(std::string const& name, Tensor const& tensor, bool needsAddress) {
        if (detail::contains(tensor.shape, -1)) throw Error("the input '" + name + "' has no shape: call setInputShape");
        size_t const bytes = detail::bytesOf(tensor.shape, tensor.type);
        if (needsAddress && bytes && !tensor.address)
            throw Error("the input '" + name + "' has no address: call setTensorAddress");
        return bytes;
    }

    void readHostInputs() {
        for (auto& [name, tensor] : tensors_) {
            if (!tensor.isInput || !tensor.onHost) continue;
            std::string_view const values(static_cast<char const*>(tensor.address), bytesOfInput(name, tensor, true));
            if (values != tensor.hostValues) isBound_ = isShaped_ = false;
            tensor.hostValues = values;
        }
    }

    void describeInput(std::string const& name, Tensor const& tensor, bool needsAddress) {
        size_t const bytes = bytesOfInput(name, tensor, needsAddress);
        slots_[name].shape = tensor.shape;
        slots_[name].type = tensor.type;
        if (tensor.onHost) std::memcpy(slots_[name].toBeWritten(true), tensor.hostValues.data(), bytes);
    }

    void borrowMemory() {
        std::map<void*, std::string> own;
        for (auto const& [name, tensor] : tensors_) {
            slots_[name].borrowed = tensor.onHost ? nullptr : tensor.address;
            if (!tensor.isInput && slots_[name].own) own[slots_[name].own.get()] = name;
        }
        for (auto const& [name, tensor] : tensors_) {
            if (!tensor.isInput) continue;
            if (own.count(tensor.address))
                throw Error("'" + name + "' lies where '" + own[tensor.address] + "' is written next: give that output an address");
            describeInput(name, tensor, true);
            if (!tensor.onHost) slots_[name].toBeWritten(false);
        }
    }

    // An engine that hands sizes on as values has to run for them. It runs on zeros, in the chain's own memory.
    void inferShapes() {
        cudaStream_t const stream = ownStream_.get();
        detail::check(cudaEventSynchronize(lastRun_.get()), "cudaEventSynchronize");
        for (auto const& [name, tensor] : tensors_) {
            slots_[name].borrowed = nullptr;
            if (tensor.isInput) describeInput(name, tensor, false);
        }
        bool areKnown = true;
        for (size_t at = 0; at < stages_.size(); ++at) {
            detail::Stage& stage = stages_[at];
            areKnown = areKnown && !stage.takesDataSizes;
            if (!areKnown) {
                for (detail::Binding const& output : stage.outputs) slots_[output.tensor].shape = output.declared;
                continue;
            }
            areKnown = stage.setShapes(slots_, stream);
            if (!areKnown || at >= stagesThatGiveSizes_) continue;
            for (detail::Binding const& input : stage.inputs) {
                auto const given = tensors_.find(input.tensor);
                if (given == tensors_.end() || !given->second.isInput || given->second.onHost) continue;
                std::memset(slots_[input.tensor].toBeWritten(true), 0, slots_[input.tensor].bytes());
            }
            stage.setAddresses(slots_, stream);
            stage.enqueue(stream);
            detail::waitFor(stream);
        }
        detail::waitFor(stream);
    }

    void enqueueAll(cudaStream_t stream) {
        for (detail::Stage& stage : stages_) stage.enqueue(stream);
    }

    void runAsBound(cudaStream_t stream) {
        // Not before shapes come a second time: those of a growing KV cache never do.
        if (std::exchange(willCapture_, false)) capture();
        if (graph_)
            detail::check(cudaGraphLaunch(graph_.get(), stream), "cudaGraphLaunch");
        else
            enqueueAll(stream);
    }

    // On the chain's own stream, since the default one cannot be captured. Nor can work that waits for the GPU.
    void capture() {
        cudaStream_t const stream = ownStream_.get();
        detail::check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
        bool recorded = true;
        try {
            enqueueAll(stream);
        } catch (Error const&) {
            recorded = false;
        }
        cudaGraph_t graph = nullptr;
        cudaGraphExec_t launchable = nullptr;
        if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) {
            if (recorded && cudaGraphInstantiateWithFlags(&launchable, graph, 0) == cudaSuccess) graph_.reset(launchable);
            cudaGraphDestroy(graph);
        }
        if (!graph_) cudaGetLastError();  // or the caller would find it there
    }

    // Destroyed from the last to the first: TensorRT wants each context gone before its engine and its memory.
    detail::Owned<cudaStream_t, cudaStreamDestroy> ownStream_;
    detail::Owned<cudaEvent_t, cudaEventDestroy> lastRun_;
    detail::Memory scratch_;
    detail::Slots slots_;
    std::map<std::string, std::unique_ptr<nvinfer1::ICudaEngine>> engines_;
    std::vector<detail::Stage> stages_;
    detail::Owned<cudaGraphExec_t, cudaGraphExecDestroy> graph_;

    detail::Names names_;
    std::map<std::string, Tensor> tensors_;
    std::set<std::string> unused_;
    size_t stagesThatGiveSizes_ = 0;
    bool wantsGraph_, willCapture_ = false, isBound_ = false, isShaped_ = false;
};

}  // namespace buildprof

#undef BUILDPROF_TENSORRT_FROM
