// A stack of one's own, and a way to pass control from one to another.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && !defined(MSL_PORTABLE)

namespace sim {

class Fiber {
 public:
  // `entry` must never return.
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    // Aligned as if by a call.
    stack_pointer_ = stack + bytes - sizeof(void*);
    resume_at_ = reinterpret_cast<void*>(entry);
  }

  // Declares every register lost, so the compiler saves only those that it still needs.
  [[gnu::always_inline]] void switch_to(Fiber& next) {
    Fiber* from = this;
    Fiber* to = &next;
    asm volatile(
        "leaq 1f(%%rip), %%rax\n"
        "movq %%rsp, 0(%0)\n"
        "movq %%rbp, 8(%0)\n"
        "movq %%rax, 16(%0)\n"
        "movq 0(%1), %%rsp\n"
        "movq 8(%1), %%rbp\n"
        "jmpq *16(%1)\n"
        "1:"
        : "+D"(from), "+S"(to)
        :
        : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15", "xmm0",
          "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9", "xmm10", "xmm11",
          "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
  }

 private:
  void* stack_pointer_ = nullptr;
  void* frame_pointer_ = nullptr;
  void* resume_at_ = nullptr;
};

}  // namespace sim

#else

#include <ucontext.h>

namespace sim {

// Far slower: each switch is a system call.
class Fiber {
 public:
  void prepare(char* stack, size_t bytes, void (*entry)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack;
    context_.uc_stack.ss_size = bytes;
    makecontext(&context_, entry, 0);
  }

  void switch_to(Fiber& next) {
    swapcontext(&context_, &next.context_);
  }

 private:
  ucontext_t context_;
};

}  // namespace sim

#endif
