#pragma once
#include <cstdint>
#include <cstring>

namespace rig {
float from_half(uint16_t bits);
uint16_t to_half(float value);
}

struct __half {
    uint16_t bits;
    __half() = default;
    __half(float value) : bits(rig::to_half(value)) {}
    operator float() const { return rig::from_half(bits); }
};
