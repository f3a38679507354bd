// A row of the table of `Runs`.
struct Run { int first, count, position, base, slot; };
INLINE Run run_at(Rows<const int> runs, int index) {
    const int* row = runs[index];
    return {row[0], row[1], row[2], row[3], row[4]};
}
