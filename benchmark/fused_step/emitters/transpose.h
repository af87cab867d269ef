// Between XLA's arrays, which hold one row after another, and vectors, which hold one cell of each row.

template <class T> struct Cells {
  typedef T Stored;
  template <class V> INLINE V from_stored(V x) { return x; }
};

template <> struct Cells<bool> {  // 1 becomes a mask, and a mask 1
  typedef signed char Stored;
  INLINE I from_stored(I x) { return -x; }
};

template <class V, class T> OUTLINE V gather(const T* array, long size, const Group& group, I address) {
  V x;
  EACH_LANE(l) x[l] = array[group.rows[l] * size + address[l]];
  return Cells<T>::from_stored(x);
}

template <class V, class T> OUTLINE void scatter(T* array, long size, const Group& group, I address, V x) {
  x = Cells<T>::from_stored(x);
  EACH_LANE(l) array[group.rows[l] * size + address[l]] = x[l];
}

#define UPPER(d, j) ((j) & d ? WIDTH + (j) - d : (j))
#define LOWER(d, j) ((j) & d ? WIDTH + (j) : (j) + d)

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, I{__VA_ARGS__})
#endif

// Exchanging the off-diagonal blocks of each size transposes a square.
template <int block> INLINE void transpose(I* square) {
  EACH_LANE(l) if (!(l & block)) {
    const I upper = square[l];
    square[l] = SHUFFLE(upper, square[l | block], ALL(UPPER, block));
    square[l | block] = SHUFFLE(upper, square[l | block], ALL(LOWER, block));
  }
  if constexpr (block > 1) transpose<block / 2>(square);
}

// In squares, of which the last overlaps the one before it.
template <class V, class T> OUTLINE void copy_in(const T* array, long size, const Group& group, V* cells) {
  if (size == 1 && group.in_order && sizeof(T) == 4) return (void)__builtin_memcpy(cells, array + group.rows[0], sizeof(V));
  typedef typename Cells<T>::Stored Line __attribute__((vector_size(sizeof(T) * WIDTH)));
  for (long k = 0; k < size && size < WIDTH; k++) {
    V x;
    EACH_LANE(l) x[l] = array[group.rows[l] * size + k];
    cells[k] = Cells<T>::from_stored(x);
  }
  for (long next = 0; next < size && size >= WIDTH; next += WIDTH) {
    const long first = min_(next, size - WIDTH);
    I square[WIDTH];
    EACH_LANE(l) {
      Line line;
      __builtin_memcpy(&line, array + group.rows[l] * size + first, sizeof line);
      square[l] = (I)Cells<T>::from_stored(__builtin_convertvector(line, V));
    }
    transpose<WIDTH / 2>(square);
    EACH_LANE(l) cells[first + l] = (V)square[l];
  }
}

template <class V, class T> OUTLINE void copy_out(T* array, long size, const Group& group, const V* cells) {
  if (size == 1 && group.in_order && sizeof(T) == 4) return (void)__builtin_memcpy(array + group.rows[0], cells, sizeof(V));
  typedef typename Cells<T>::Stored Line __attribute__((vector_size(sizeof(T) * WIDTH)));
  for (long k = 0; k < size && size < WIDTH; k++) {
    const V x = Cells<T>::from_stored(cells[k]);
    EACH_LANE(l) array[group.rows[l] * size + k] = x[l];
  }
  for (long next = 0; next < size && size >= WIDTH; next += WIDTH) {
    const long first = min_(next, size - WIDTH);
    I square[WIDTH];
    EACH_LANE(l) square[l] = (I)cells[first + l];
    transpose<WIDTH / 2>(square);
    EACH_LANE(l) {
      const Line line = __builtin_convertvector(Cells<T>::from_stored((V)square[l]), Line);
      __builtin_memcpy(array + group.rows[l] * size + first, &line, sizeof line);
    }
  }
}
