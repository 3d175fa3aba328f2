"""C++ that every CPU kernel starts with: vector and half types, views, and the epilogue."""

from ..calls.operands import OPERANDS

_TYPES = r"""
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <vector>
#include <omp.h>
#include <sys/mman.h>

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL_4 _Pragma("GCC unroll 4")
#define UNROLL _Pragma("GCC unroll 32")
#define JTS_ONLY_PLANAR true

namespace jts { namespace {

#if defined(JTS_VECTOR_BYTES)
constexpr int VECTOR_BYTES = JTS_VECTOR_BYTES;
#elif defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif
#if defined(__aarch64__)
constexpr int REGISTERS = 32;
#else
constexpr int REGISTERS = VECTOR_BYTES == 64 ? 32 : 16;
#endif

// Intel's processors have these instructions too, but there they are slower than float32's.
#if defined(__AVX512BF16__) && defined(__SSE4A__) && !defined(JTS_VECTOR_BYTES)
#define JTS_BRAIN_DOTS
#endif

struct Half { uint16_t bits; };
struct Brain { uint16_t bits; };
"""

_COMMON = r"""
constexpr I L = VECTOR_BYTES / sizeof(T);
constexpr T INF = std::numeric_limits<T>::infinity();
typedef std::conditional<sizeof(T) == 4, int32_t, int64_t>::type Lane;
typedef T Vec __attribute__((vector_size(VECTOR_BYTES)));
typedef Lane Lanes __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Words __attribute__((vector_size(L * 4)));
typedef uint16_t Shorts __attribute__((vector_size(L * 2)));
typedef float Floats __attribute__((vector_size(L * 4)));

template <class V> INLINE V read(const void* p) { V v; memcpy(&v, p, sizeof v); return v; }
INLINE Vec splat(T value) { return value - Vec{}; }
INLINE Lanes lane_numbers() {
    static const Lane numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return read<Lanes>(numbers);
}
INLINE Lanes lanes_between(I from, I to) {
    return (lane_numbers() >= Lane(from)) & (lane_numbers() < Lane(to));
}
INLINE bool any(Lanes mask) {
    uint64_t bits = 0;
    UNROLL for (int i = 0; i < VECTOR_BYTES; i += 8) bits |= read<uint64_t>((const char*)&mask + i);
    return bits;
}
// Lane i of the result is element pick[i] of a followed by b.
INLINE Vec shuffle(Vec a, Vec b, Lanes pick) {
#if defined(__clang__)
    Vec v;
    UNROLL for (int i = 0; i < L; i++) v[i] = pick[i] < L ? a[pick[i] % L] : b[pick[i] % L];
    return v;
#else
    return __builtin_shuffle(a, b, pick);
#endif
}

// The first or second `half` of even[0], odd[0], even[1], odd[1] and so on.
INLINE Vec interleave(Vec even, Vec odd, int half) {
    const Lanes n = lane_numbers();
    return shuffle(even, odd, n / 2 + (n & 1) * Lane(L) + Lane(half * L / 2));
}

// Lane i of the result is lane i + by, round the end.
INLINE Vec rotate(Vec v, I by) { return shuffle(v, v, lane_numbers() + Lane(by)); }

// Keeps a value in a register; otherwise the compiler reloads it for every multiply-add.
INLINE Vec pinned(Vec v) {
#if defined(__x86_64__) && !defined(JTS_VECTOR_BYTES)
    asm("" : "+v"(v));
#endif
    return v;
}

// Hides how a pointer was made, so that the compiler steps it instead of tabling every offset.
template <class P> INLINE P opaque(P p) {
    asm("" : "+r"(p));
    return p;
}
INLINE double lane_sum(Vec v) {
    UNROLL for (int bit = L / 2; bit; bit /= 2) v += shuffle(v, v, lane_numbers() ^ bit);
    return v[0];
}

INLINE Vec load(const T* p) { return read<Vec>(p); }
INLINE Vec load(const Brain* p) {
#if defined(JTS_BRAIN_DOTS)
    if (sizeof(T) == 4) {  // the compiler would widen each half apart
        Lanes wide;
        asm("vpmovzxwd %1, %0" : "=v"(wide) : "v"(read<Shorts>(p)));
        return (Vec)(wide << 16);
    }
#endif
    Words bits = __builtin_convertvector(read<Shorts>(p), Words) << 16;
    return __builtin_convertvector((Floats)bits, Vec);
}
INLINE Vec load(const Half* p) {
    Words half = __builtin_convertvector(read<Shorts>(p), Words), size = half & 0x7fff;
    Words normal = (size << 13) + (112u << 23), special = normal + (112u << 23);
    // A subnormal is its mantissa in units of 2^-24, which is the last place of 0.5f.
    Words tiny = (Words)((Floats)(size | 0x3f000000) - 0.5f);
    Words bits = size < 0x400 ? tiny : size >= 0x7c00 ? special : normal;
    return __builtin_convertvector((Floats)(bits | (half & 0x8000) << 16), Vec);
}
INLINE void store(T* p, Vec v) {
    typedef T Unaligned __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(T))));
    *(Unaligned*)p = v;
}
// Both half types round to nearest, ties to even.
INLINE void store(Brain* p, Vec v) {
#if defined(JTS_BRAIN_DOTS)
    if (sizeof(T) == 4) {
        Shorts narrow;
        asm("vcvtneps2bf16 %1, %0" : "=v"(narrow) : "v"(v));
        return (void)memcpy(p, &narrow, sizeof narrow);
    }
#endif
    Words bits = (Words)__builtin_convertvector(v, Floats);
    Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    Words half = (bits & 0x7fffffff) > 0x7f800000 ? Words{} + 0x7fc0 : rounded;
    Shorts packed = __builtin_convertvector(half, Shorts);
    memcpy(p, &packed, sizeof packed);
}
INLINE void store(Half* p, Vec v) {
    Words bits = (Words)__builtin_convertvector(v, Floats), size = bits & 0x7fffffff;
    Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Words tiny = (Words)((Floats)size + 0.5f) - 0x3f000000;
    Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    Words half = size >= (143u << 23) ? special : size < (113u << 23) ? tiny : normal;
    Shorts packed = __builtin_convertvector(half | (bits >> 16 & 0x8000), Shorts);
    memcpy(p, &packed, sizeof packed);
}
// To an aligned address, without first reading the cache line or keeping it.
#if defined(__AVX__) && !defined(JTS_VECTOR_BYTES)
constexpr bool CAN_STREAM = std::is_same<S, T>::value;
INLINE void stream(S* p, Vec v) { asm("vmovntps %1, %0" : "=m"(*(Vec*)p) : "v"(v)); }
#else
constexpr bool CAN_STREAM = false;
INLINE void stream(S* p, Vec v) { store(p, v); }
#endif
// Stores `count` < L lanes, from lane `first` on, where a whole vector would put them.
template <class E> INLINE void store_some(E* p, Vec v, I count, I first = 0) {
#if defined(__AVX512F__) && !defined(JTS_VECTOR_BYTES) && !defined(__SANITIZE_ADDRESS__)
    typedef float Sixteen __attribute__((vector_size(64)));
    if (std::is_same<E, float>::value)
        return __builtin_ia32_storeups512_mask((float*)p, (Sixteen)v, ((1 << count) - 1) << first);
#endif
    E all[L];
    store(all, v);
    UNROLL for (I part = L / 2; part; part /= 2)
        if (count & part) memcpy(p + first, all + first, part * sizeof(E)), first += part;
}

// A matrix product takes its factors in *words*, each as large as a T. Where the processor has dot
// products for bfloat16, a word is a pair of those, and otherwise it is one T.
#if defined(JTS_BRAIN_DOTS)
constexpr I PAIR = std::is_same<S, Brain>::value ? 2 : 1;
#else
constexpr I PAIR = 1;
#endif
typedef std::conditional<PAIR == 2, Brain, T>::type Factor;
INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(JTS_BRAIN_DOTS)
    if (PAIR == 2) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
    return PAIR == 2 ? sum : sum + a * b;
}
INLINE Vec splat_word(const T* p) { return PAIR == 1 ? splat(*p) : (Vec)(Lanes{} + read<Lane>(p)); }

// p[odd], p[odd + 2], ...; reads the 2 L elements from p.
INLINE Vec load_alternate(const S* p, int odd = 0) {
    const Lanes n = lane_numbers();
    if (L != 8 || sizeof(T) != 4) return shuffle(load(p), load(p + L), n * 2 + odd);
    // In two steps, of which only one crosses the halves of an AVX register.
    const Lanes within_halves = (n & 4) + (n & 1) * 2 + (n & 2) * 4 + odd;
    const Vec mixed = pinned(shuffle(load(p), load(p + L), within_halves));
    return shuffle(mixed, mixed, (n & 1) + (n & 2) * 2 + (n & 4) / 2);
}

// Every thread of ours holds one of these while it works. Loading Jittor's ops leaves some threads
// flushing subnormals to zero and others not; ours all do, so results do not depend on who computes
// them. At the end, what the thread streamed becomes visible to the others.
struct AtWork {
#if defined(__x86_64__)
    const unsigned before = __builtin_ia32_stmxcsr();
    AtWork() { __builtin_ia32_ldmxcsr(before | 0x8040); }
    ~AtWork() { __builtin_ia32_sfence(), __builtin_ia32_ldmxcsr(before); }
#elif defined(__aarch64__)
    uint64_t before;
    AtWork() {
        asm volatile("mrs %0, fpcr" : "=r"(before));
        asm volatile("msr fpcr, %0" : : "r"(before | 1 << 24));
    }
    ~AtWork() { asm volatile("msr fpcr, %0" : : "r"(before)); }
#endif
};

// Tasks are handed out in this many at a time: runs long enough to prefetch along, and short enough
// that a core which is slowed by a neighbour does not hold the others up.
inline I batch_of(I tasks) { return ceil_div(tasks, 16 * omp_get_max_threads()); }

// Asks for huge pages where a large output is about to be touched for the first time, as NumPy
// does. On 2 Zen 4 cores, kernels that wait for memory then run 10 to 40% faster.
inline void prefer_huge_pages(void* start, I bytes) {
#if defined(MADV_HUGEPAGE)
    const I skipped = -uintptr_t(start) % 4096;
    if (bytes >= 4 << 20) madvise((char*)start + skipped, bytes - skipped, MADV_HUGEPAGE);
#endif
}

// Memory that lives as long as one kernel call, aligned to a cache line.
template <class E> struct Scratch {
    E* data = nullptr;
    explicit Scratch(I count) {
        if (posix_memalign((void**)&data, 64, most(count, 1) * sizeof(E))) throw std::bad_alloc();
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() { free(data); }
    operator E*() const { return data; }
};

NOINLINE Vec gather(const S* data, I at, I step, I from, I to) {
    S lanes[L] = {};
    for (I i = from; i < to; i++) lanes[i] = data[at + i * step];
    return load(lanes);
}
// Lanes [from, to) are the elements at + lane * step, and the others are arbitrary. Whole vectors
// are read wherever that stays inside the Var.
INLINE Vec fetch(const Map& map, I at, I step, I from, I to) {
    if (step <= 2 && at >= 0 && at + L * step <= map.size)
        return step == 1 ? load(map.data + at) : load_alternate(map.data + at);
    return gather(map.data, at, step, from, to);
}

template <class E> INLINE void ask_for(const E* data, I at, I bytes_ahead = 0) {
    __builtin_prefetch((const void*)(uintptr_t(data) + at * sizeof(E) + bytes_ahead), 0, 2);
}

// Asks for memory that will be needed next, a few cache lines per step of the arithmetic, so that
// the two overlap. Addresses may lie anywhere: a prefetch never faults.
struct Ahead {
    struct Rows { uintptr_t next, end; I bytes, pitch, rows, lines, pace, credit; };
    Rows streams[5];
    int count = 0;

    // `rows` runs of `columns` elements, `apart` from each other.
    template <class E> INLINE void add(const E* data, I at, I rows, I columns, I apart) {
        I bytes = columns * sizeof(E), pitch = apart * sizeof(E);
        if (bytes + 128 >= pitch) bytes += (rows - 1) * pitch, rows = 1;
        const uintptr_t start = uintptr_t(data) + at * sizeof(E);
        bytes += 63;
        streams[count++] = {start, start + bytes, bytes, pitch, rows, rows * ((bytes + 63) >> 6), 0,
                            0};
    }
    INLINE void add(const Map& map, I at, I rows, I columns) {
        add(map.data, at, rows, columns, map.row);
    }
    INLINE void add_planes(const Map& map, I n, I c) {
        add(map, map.at(n, c, 0, 0), 1, L * least(map.plane, map.sample));
    }
    INLINE void spread_over(I work) {
        const float share = 256.0f / most(work, 1);
        for (int i = 0; i < count; i++) streams[i].pace = I(streams[i].lines * share) + 1;
    }
    INLINE void step(I work) {
        for (int i = 0; i < count; i++) {
            Rows& s = streams[i];
            I credit = s.credit + s.pace * work;
            uintptr_t next = s.next;
            for (; credit > 0; credit -= 256) {
                __builtin_prefetch((const void*)next, 0, 2);
                if ((next += 64) < s.end) continue;
                if (--s.rows <= 0) { credit = s.pace = 0; break; }
                s.end += s.pitch, next = s.end - s.bytes;
            }
            s.credit = credit, s.next = next;
        }
    }
};

// Along one axis, filter element `index` meets source position `output position * step + shift`.
struct Tap { I index, shift; };
typedef std::vector<Tap> Taps;

// These two are templates so that only the kernels that call them compile std::vector.
template <class = void> Taps forward_taps(I kernel, I dilation, I pad) {
    Taps taps;
    for (I k = 0; k < kernel; k++) taps.push_back({k, k * dilation - pad});
    return taps;
}
// Input positions phase, phase + stride, ... get their gradient from an unstrided convolution of
// the output gradient with these taps.
template <class = void> Taps backward_taps(I kernel, I dilation, I pad, I stride, I phase) {
    Taps taps;
    for (I k = 0; k < kernel; k++) {
        I reach = phase + pad - k * dilation;
        if (reach % stride == 0) taps.push_back({k, reach / stride});
    }
    return taps;
}

struct Epilogue : Destination<S> {
    Epilogue(const Destination<S>& fields) : Destination<S>(fields) {}

    // For one slice of a volume.
    INLINE Epilogue at_depth(I z) const {
        Epilogue own = *this;
        own.out = out.at_depth(z), own.add = add.at_depth(z), own.gate = gate.at_depth(z);
        return own;
    }

    // An output this large leaves the cache before it is read. On 2 Zen 4 cores, a copy of 64 MB
    // runs at 50 GB/s streamed and 32 GB/s otherwise.
    INLINE bool streams() const {
        return CAN_STREAM && !has_add && out.size * sizeof(S) >= 16 << 20 && out.W >= 128;
    }
    // Whether rows of this width follow each other in memory, in every map.
    INLINE bool flat(I width) const {
        return out.row == width && (!has_add || add.row == width) &&
               (!has_gate || gate.row == width);
    }
    INLINE void look_at(Ahead& ahead, I n, I c, I y, I x, I rows, I columns) const {
        each_map([&](const Map& map) { ahead.add(map, map.at(n, c, y, x), rows, columns); });
    }
    INLINE void look_at_planes(Ahead& ahead, I n, I c) const {
        each_map([&](const Map& map) { ahead.add_planes(map, n, c); });
    }
    template <class Visit> INLINE void each_map(Visit visit) const {
        if (!streams()) visit(out);
        if (has_add && add.data != out.data) visit(add);
        if (has_gate) visit(gate);
    }

    // Finishes and stores `rows` rows of `count` values, `pitch` apart and readable up to a whole
    // vector, starting at (y, x).
    void put(I n, I c, I y, I x, I rows, I count, const T* values, I pitch) const {
        if (count == pitch && flat(count)) count *= rows, rows = 1;
        if (has_add || has_gate) put_rows<2>(n, c, y, x, rows, count, values, pitch);
        else if (low > -INF || high < INF)
            put_rows<1>(n, c, y, x, rows, count, values, pitch);
        else put_rows<0>(n, c, y, x, rows, count, values, pitch);
    }

    // WORK is 0 for the bias alone, 1 with a clamp and 2 for everything. NaN passes a clamp.
    template <int WORK> struct Finish {
        Vec bias, low, high;
        bool adds, gates;
        INLINE Finish(const Epilogue& s, I c)
            : bias(splat(s.has_bias ? s.bias[c] : 0)), low(splat(s.low)), high(splat(s.high)),
              adds(WORK == 2 && s.has_add), gates(WORK == 2 && s.has_gate) {}
        template <class A, class G> INLINE Vec operator()(Vec v, A addend, G gate) const {
            v += bias;
            if (WORK == 0) return v;
            if (adds) v += addend();
            if (gates) {
                Vec g = gate();
                return (g <= low) | (g >= high) ? Vec{} : v;
            }
            v = low > v ? low : v;
            return high < v ? high : v;
        }
    };

    template <int WORK>
    INLINE void put_rows(I n, I c, I y, I x, I rows, I count, const T* values, I pitch) const {
        const Finish<WORK> finish(*this, c);
        const S *adds = add.data, *gates = gate.data;
        S* const outs = out.data;
        const I down = out.row, line = 64 / sizeof(S);
        const bool streaming = streams() && count >= 4 * line;
        I at = out.at(n, c, y, x), add_at = add.at(n, c, y, x), gate_at = gate.at(n, c, y, x);
        for (I r = 0; r < rows; r++) {
            auto whole = [&](I i) {
                return finish(load(values + i), [&] { return load(adds + add_at + i); },
                              [&] { return load(gates + gate_at + i); });
            };
            if (streaming) {  // whole cache lines; no other store may even span one of them
                const I from = -(uintptr_t(outs + at) / sizeof(S)) % line;
                const I to = from + (count - from) / line * line;
                if (from) ask_for(outs, at + 8 * down);
                if (to < count) ask_for(outs, at + 8 * down + count - 1);
                I i = 0;
                for (; i + L <= from; i += L) store(outs + at + i, whole(i));
                if (const I n = from - i)
                    store_some(outs + at + from - L, rotate(whole(i), n), n, L - n);
                for (i = from; i < to; i += L) stream(outs + at + i, whole(i));
                for (; i + L <= count; i += L) store(outs + at + i, whole(i));
                if (const I n = count - i)
                    store_some(outs + at + i, rotate(whole(count - L), L - n), n);
            } else if (count >= L) {
                // The last vector overlaps the one before. It is read first, as add may be out.
                const Vec last = whole(count - L);
                UNROLL_4 for (I i = 0; i < count - L; i += L) store(outs + at + i, whole(i));
                store(outs + at + count - L, last);
            } else {
                store_some(outs + at,
                           finish(load(values), [&] { return fetch(add, add_at, 1, 0, count); },
                                  [&] { return fetch(gate, gate_at, 1, 0, count); }),
                           count);
            }
            values += pitch, at += down;
            if (WORK == 2) add_at += add.row, gate_at += gate.row;
        }
    }
};

template <class Visit> void each_index(I count, const Visit visit) {
    #pragma omp parallel for schedule(static)
    for (I i = 0; i < count; i++) visit(i);
}

} }
"""

COMMON = _TYPES + OPERANDS + _COMMON
