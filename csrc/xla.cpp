#include "xla.h"

#include <cstring>
#include <map>
#include <mutex>

#include "correlation.h"
#include "pages.h"
#include "program.h"

namespace anypad {
namespace {

// The leading fields of the structures in XLA's binary interface, as of its version 0.1. They are
// spelt out here so that the build needs no JAX. XLA refuses a version that it no longer supports.
struct Head {
  size_t size;
  struct Annex* extension;
};
struct Version {
  Head head;
  int major, minor;
};
struct Annex {  // XLA calls it an extension.
  size_t size;
  int kind;
  Annex* next;
  struct Metadata {
    size_t size;
    Version version;
    std::uint32_t traits;
  }* metadata;  // Only in one of kind kAsksMetadata.
};
struct Error {
  Head head;
  const char* message;
  int code;
};
struct Thrown {
  Head head;
  void* error;
};
struct Task {
  Head head;
  void* context;
  void (*function)(void*);
  void* argument;
};
struct Api {
  Head head;
  Version version;
  const void* internal;
  void* (*make_error)(Error*);
  void* get_message;
  void (*destroy_error)(Thrown*);
  void* others[8];
  void* (*schedule)(Task*);
};
struct Array {
  Head head;
  int dtype;
  char* data;
  std::int64_t rank, *shape;
};
struct Arrays {
  Head head;
  std::int64_t count;
  int* kinds;
  Array** all;
};
struct Text {
  const char* data;
  size_t size;
};
struct Attributes {
  Head head;
  std::int64_t count;
  int* kinds;
  Text **names, **values;
};
struct Frame {
  Head head;
  const Api* api;
  void* context;
  int stage;
  Arrays operands, results;
  Attributes attributes;
};
constexpr int kAsksMetadata = 1, kTextAttribute = 4, kInvalidArgument = 3;

constexpr size_t kMaxPrograms = 1024;

// State shared by all calls. Programs are cached, because they compile shuffle tables only after
// they have run for a while.
struct Shared {
  std::mutex mutex;
  std::map<std::string, std::shared_ptr<Program>, std::less<>> programs;
  const Kernels* kernels = &baseline;
  int threads = 1;
};
Shared& shared = *new Shared;  // Never destroyed: XLA's threads outlive every static destructor.

Index integer(std::string_view text, size_t position) {
  require(position < text.size() / sizeof(Index), "the attribute is too short");
  Index number;
  std::memcpy(&number, text.data() + position * sizeof number, sizeof number);
  return number;
}

std::vector<Index> code_of(std::string_view text) {
  std::vector<Index> code;
  while (Index(code.size()) < integer(text, 1)) code.push_back(integer(text, code.size() + 2));
  return code;
}

std::shared_ptr<Program> program_of(std::string_view text) {
  if (const auto found = shared.programs.find(text); found != shared.programs.end()) {
    return found->second;
  }
  const std::vector<Index> code = code_of(text);
  auto program = std::make_shared<Program>(
      code.data(), code.data() + code.size(),
      std::make_shared<const std::string>(text.substr((code.size() + 2) * sizeof(Index))),
      *shared.kernels);
  if (shared.programs.size() >= kMaxPrograms) shared.programs.clear();
  return shared.programs[std::string(text)] = program;
}

// The memory of buffer `i`, if the result is buffer `written`, and the operands are the others.
char* buffer_of(const Frame& frame, size_t i, size_t written, Index item, const Needs::Need& need) {
  const size_t operand = i > written ? i - 1 : i;
  const Array& array = i == written ? *frame.results.all[0] : *frame.operands.all[operand];
  Index bytes = item;
  for (int axis = 0; axis < array.rank; ++axis) bytes *= array.shape[axis];
  require(Extent{0, bytes}.holds(need.extent) && (i == written || !need.is_written),
          "the job reaches outside its array");
  if (i == written) advise_huge_pages(array.data, bytes);
  return array.data;
}

void run_program(const Frame& frame, std::string_view text, const Lender& lender) {
  std::unique_lock lock(shared.mutex);
  const std::shared_ptr<Program> program = program_of(text);
  const auto copies = program->count_run();
  const Team team{shared.threads, false, &lender};
  lock.unlock();

  const size_t written = integer(text, 0);
  require(program->passed_in == size_t(frame.operands.count) + 1 && written < program->passed_in,
          "the wrong number of arrays");
  const Buffers buffers(*program, [&](size_t i, const Needs::Need& need) {
    return buffer_of(frame, i, written, program->item(), need);
  });
  program->run(buffers.data(), copies, team);
}

void run_correlation(const Frame& frame, std::string_view text, const Lender& lender) {
  std::unique_lock lock(shared.mutex);
  const Kernels& kernels = *shared.kernels;
  const Team team{shared.threads, false, &lender};
  lock.unlock();

  const std::vector<Index> code = code_of(text);
  const Correlation correlation(code.data(), code.data() + code.size(), kernels);
  const auto goal = goal_of(integer(text, 0));
  require(correlation.passed_in == size_t(frame.operands.count) + 1, "the wrong number of arrays");
  std::vector<char*> buffers(correlation.passed_in);
  for (size_t i = 0; i < correlation.passed_in; ++i) {
    const Needs::Need need = correlation.need(i, goal);
    if (need.is_used) buffers[i] = buffer_of(frame, i, kResult, correlation.item(i), need);
  }
  correlation.run(buffers.data(), goal, team);
}

template <auto run>
void* handle(Frame* frame) {
  if (const Annex* asked = frame->head.extension; asked && asked->kind == kAsksMetadata) {
    asked->metadata->version = {{sizeof(Version), nullptr}, 0, 1};
    asked->metadata->traits = 0;
    return nullptr;
  }
  // Borrow XLA's threads. Our own would compete with them for the cores in the next operation.
  const Lender lender = [&](void (*function)(void*), void* argument) {
    Task task{{sizeof task, nullptr}, frame->context, function, argument};
    Thrown thrown{{sizeof thrown, nullptr}, frame->api->schedule(&task)};
    if (thrown.error) frame->api->destroy_error(&thrown);
    return !thrown.error;
  };
  try {
    const Attributes& attributes = frame->attributes;
    require(
        frame->results.count == 1 && attributes.count == 1 && attributes.kinds[0] == kTextAttribute,
        "it needs one result and one attribute");
    run(*frame, {attributes.values[0]->data, attributes.values[0]->size}, lender);
    return nullptr;
  } catch (const std::exception& caught) {
    Error error{{sizeof error, nullptr}, caught.what(), kInvalidArgument};
    return frame->api->make_error(&error);
  }
}

}  // namespace

void* xla_handler() { return reinterpret_cast<void*>(handle<run_program>); }
void* xla_correlation_handler() { return reinterpret_cast<void*>(handle<run_correlation>); }

void configure_xla(const Kernels& kernels, int threads) {
  const std::lock_guard lock(shared.mutex);
  if (shared.kernels != &kernels) shared.programs.clear();
  shared.kernels = &kernels;
  shared.threads = threads;
}

}  // namespace anypad
