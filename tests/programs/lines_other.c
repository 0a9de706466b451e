/* A second unit for lines.c, with a static variable of the same name. */
static volatile int unit_id = 2;

long other_unit(long value) {
    long result = value % 13;
    return result + unit_id; /* MARK other */
}
