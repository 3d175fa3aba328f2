"""C++ that starts both devices' `vectors.py`: how a kernel addresses the elements it visits.

A kernel written for both devices handles one `Run` at a time: `V` vectors of `L` lanes. On a CPU a
run is one vector along a row. On a GPU a vector has one lane, and in a channels-last map a run is
several channels of one pixel.
"""

PLACES = r"""
#define EACH(i) UNROLL for (int i = 0; i < V; i++)

struct Run {
    Vec at[V];
    DEVICE Vec& operator[](int i) { return at[i]; }
    DEVICE const Vec& operator[](int i) const { return at[i]; }
};

// A run's first element, and how many of its elements exist. The others are arbitrary.
struct At { I n, c, z, y, x, count; };

struct Box {
    I z, y, x, D, H, W;
    INLINE I area() const { return D * H * W; }
};

// A driver visits `count()` boxes in each plane, of which none has more than `area()` positions.
struct OneBox {
    Box box;
    OneBox(I D, I H, I W) : box{0, 0, 0, D, H, W} {}
    template <class E> explicit OneBox(const View<E>& map) : OneBox(map.D, map.H, map.W) {}
    I count() const { return 1; }
    I area() const { return box.area(); }
    DEVICE Box operator()(I) const { return box; }
};

// Work that sums over planes has a `Total`, with `nothing()`, `join(a, b)` and
// `finish(n, c, box, total)`. The driver leaves a total for each *range* of each box of each plane,
// and these are joined in an order that depends on the shapes alone.
template <class Work> struct JoinRanges {
    typedef typename Work::Total Total;
    static constexpr I GROUP = 32;
    Work work;
    const Total* parts;
    I N, C, boxes, ranges;
    Total* joined;  // or null, for the last step

    DEVICE void operator()(I i) const {
        const I each = N * C * boxes, plane = i % each, first = i / each * GROUP;
        Total total = Work::nothing();
        for (I r = first; r < least(first + GROUP, ranges); r++)
            total = Work::join(total, parts[r * each + plane]);
        if (joined) joined[i] = total;
        else work.finish(plane / C % N, plane % C, plane / C / N, total);
    }
};

// `parts` is [range][box][sample][channel].
template <class Work>
void join_ranges(const Work& work, const typename Work::Total* parts, I N, I C, I boxes, I ranges) {
    const I groups = ceil_div(ranges, JoinRanges<Work>::GROUP), count = groups * N * C * boxes;
    const Scratch<typename Work::Total> joined(groups > 1 ? count : 0);
    each_index(count, JoinRanges<Work>{work, parts, N, C, boxes, ranges,
                                       groups > 1 ? joined.data : nullptr});
    if (groups > 1) join_ranges(work, joined.data, N, C, boxes, groups);
}
"""
