// Runs the kernels' entry points for emulated.py, on memory that the two share.
#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

#include "kernels.c"

#define ENTRY(name) {#name, (void (*)())name}

int main(int count, char **arguments) {  // the shared file, its address and its size
    const struct { const char *name; void (*run)(); } entries[] = {
        ENTRY(linear), ENTRY(embed), ENTRY(norm), ENTRY(attention), ENTRY(layers), ENTRY(recurrent_inputs), ENTRY(delta_rule),
        ENTRY(sample), ENTRY(plan_integers), ENTRY(pack_integers), ENTRY(rounded_inputs), ENTRY(forward),
        ENTRY(short_conv), ENTRY(load_matrix)};
    void *base = (void *)atol(arguments[2]);
    if (mmap(base, atol(arguments[3]), PROT_READ | PROT_WRITE, MAP_SHARED, open(arguments[1], O_RDWR), 0) != base) return 1;
    setlinebuf(stdout);
    puts(instruction_set());
    char name[32];
    for (long w[8]; scanf("%31s %ld %ld %ld %ld %ld %ld %ld %ld", name, w, w + 1, w + 2, w + 3, w + 4, w + 5, w + 6, w + 7) == 9;)
        for (size_t i = 0; i < sizeof entries / sizeof *entries; i++)
            if (!strcmp(name, entries[i].name)) entries[i].run(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7]), puts("done");
}
