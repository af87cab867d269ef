// The rows that run together on a CPU. Where there are too few, the last is repeated.

struct Group {
  void* const* buffers;
  long rows[WIDTH];
  bool in_order;  // each row follows the one before
};
