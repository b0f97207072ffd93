// Runs a build of the kernels where there is no Python, as in an emulator. tests/builds.py writes its input.
//
//   driver LIBRARY        answers requests on standard input, all of whose numbers have 8 bytes
//   driver LIBRARY NAME   prints whether the library finds the instruction set of that name in this processor
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

namespace {

using Int = int64_t;

void* library;

template <class Function>
Function* exported(const char* name) {
  return reinterpret_cast<Function*>(dlsym(library, name));
}

void receive(void* data, size_t size) {
  if (std::fread(data, 1, size, stdin) != size) std::exit(0);  // the tests are over
}

Int receive_number() {
  Int number;
  receive(&number, sizeof number);
  return number;
}

void reply(const void* data, size_t size) {
  std::fwrite(data, 1, size, stdout);
  std::fflush(stdout);
}

void find_kernel() {
  const Int argument_bytes = receive_number();
  std::string name(receive_number(), '\0');
  receive(name.data(), name.size());
  const Int index = exported<Int(const char*, Int)>("litcache_find_kernel")(name.c_str(), argument_bytes);
  reply(&index, sizeof index);
}

struct Pointer {
  Int place, target;
};

// A case is an image of memory that begins with the calls, and the pointers from one place in it to another.
void run_case() {
  const Int threads = receive_number(), call_bytes = receive_number(), image_bytes = receive_number();
  std::vector<Pointer> pointers(receive_number());
  char* image = static_cast<char*>(std::aligned_alloc(64, image_bytes / 64 * 64 + 64));
  receive(image, image_bytes);
  receive(pointers.data(), pointers.size() * sizeof(Pointer));
  const auto word_at = [=](Int place) -> char*& { return *reinterpret_cast<char**>(image + place); };
  std::vector<char*> originals;
  for (const auto [place, target] : pointers) originals.push_back(std::exchange(word_at(place), image + target));

  if (!exported<bool(const char*, Int, int)>("litcache_run")(image, call_bytes, threads)) std::abort();

  // What only looked like a pointer, in an output that was not initialised, has been overwritten and must stay so.
  for (size_t i = 0; i < pointers.size(); ++i) {
    if (word_at(pointers[i].place) == image + pointers[i].target) word_at(pointers[i].place) = originals[i];
  }
  reply(image, image_bytes);
  std::free(image);
}

}  // namespace

int main(int count, char** arguments) {
  library = dlopen(arguments[1], RTLD_NOW);
  if (!library) {
    std::fprintf(stderr, "%s\n", dlerror());
    return 2;
  }
  if (count > 2) {
    std::puts(exported<bool(const char*)>("litcache_supports")(arguments[2]) ? "yes" : "no");
    return 0;
  }
  while (true) receive_number() == 'f' ? find_kernel() : run_case();
}
