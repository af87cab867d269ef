// For a loop that runs in one lane's row, with a trip in each lane.

#define NUMBER(_, l) (l)
#define CELL_IN_LANE(cells, l) (cells)[address[l] * WIDTH + only]

static const I LANE_NUMBERS = {ALL(NUMBER, _)};

template <class V> INLINE V gather(const V* cells, int only, I address) {
  return (V)I{ALL(CELL_IN_LANE, (int*)cells)};
}

template <class V> INLINE void scatter(V* cells, int only, I address, V x) {
  EACH_LANE(l) CELL_IN_LANE((int*)cells, l) = ((I)x)[l];
}

template <class V, class T> INLINE V gather(const T* array, long size, const Group& group, int only, I address) {
  typedef typename Cells<T>::Stored Line __attribute__((vector_size(sizeof(T) * WIDTH)));
  const T* row = array + group.rows[only] * size;
  Line line;
  if (any(address != address[0] + LANE_NUMBERS)) {
    for (int l = 0; l < WIDTH; l++) line[l] = row[address[l]];
  } else {
    __builtin_memcpy(&line, row + address[0], sizeof line);
  }
  return Cells<T>::from_stored(__builtin_convertvector(line, V));
}
