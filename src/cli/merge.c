#include "cli/merge.h"

#include "cli/files.h"

#include <string.h>

// The cells of a Markdown row, or none if the line is no row.
static list cells_of(const char *line) {
    const list pieces = split(line, '|');
    return line[0] == '|' && pieces.count > 2 ? (list){pieces.items + 1, pieces.count - 2} : (list){};
}

// A run shows a setting's column only where it is not the default. Each goes after the one that its run has before it.
static list all_columns(list outputs) {
    list columns = {};
    for (int run = 0; run < outputs.count; run++) {
        const list own = cells_of(split(outputs.items[run], '\n').items[0]);
        for (int i = 0; i < own.count; i++) {
            if (index_of(columns, own.items[i]) < 0) {
                const int place = i > 0 ? index_of(columns, own.items[i - 1]) + 1 : 0;
                push(&columns, own.items[i]);
                memmove(columns.items + place + 1, columns.items + place,
                        (size_t)(columns.count - 1 - place) * sizeof(char *));
                columns.items[place] = own.items[i];
            }
        }
    }
    return columns;
}

static void print_markdown(list outputs) {
    const list columns = all_columns(outputs);
    if (columns.count == 0) {
        return; // the first run failed before its table
    }
    list cells = {};
    const char *footer = "";
    push_each(&cells, (const char *const *)columns.items);
    for (int run = 0; run < outputs.count; run++) {
        const list lines = split(outputs.items[run], '\n');
        const list header = cells_of(lines.items[0]);
        for (int line = 2; line < lines.count; line++) {
            const list row = cells_of(lines.items[line]);
            footer = row.count == 0 && *lines.items[line] ? lines.items[line] : footer;
            for (int i = 0; row.count > 0 && row.count == header.count && i < columns.count; i++) {
                const int place = index_of(header, columns.items[i]);
                push(&cells, place >= 0 ? row.items[place] : strncmp(columns.items[i], "type_", 5) == 0 ? "f16" : "");
            }
        }
    }
    int *widths = allocate((size_t)columns.count, sizeof *widths);
    for (int i = 0; i < cells.count; i++) {
        const int width = (int)strlen(cells.items[i]);
        widths[i % columns.count] = width > widths[i % columns.count] ? width : widths[i % columns.count];
    }
    for (int i = 0; i < cells.count; i++) {
        const int column = i % columns.count;
        const int hidden_bytes = strstr(cells.items[i], "±") != nullptr;
        printf("| %*s %s", widths[column] + hidden_bytes, cells.items[i], column + 1 == columns.count ? "|\n" : "");
        for (int rule = 0; i + 1 == columns.count && rule < columns.count; rule++) {
            printf("| %s: %s", (char *)memset(allocate((size_t)widths[rule], 1), '-', (size_t)widths[rule] - 1),
                   rule + 1 == columns.count ? "|\n" : "");
        }
    }
    printf("\n%s\n", footer);
}

static void print_json(list outputs) {
    list objects = {};
    for (int i = 0; i < outputs.count; i++) {
        const char *first = strchr(outputs.items[i], '{');
        if (first && strrchr(first, '}')) {
            push(&objects, format("  %.*s", (int)(strrchr(first, '}') + 1 - first), first));
        }
    }
    printf("[\n%s\n]\n", join(objects, ",\n"));
}

void print_merged(const char *kind, list outputs) {
    if (strcmp(kind, "md") == 0) {
        print_markdown(outputs);
    } else if (strcmp(kind, "json") == 0) {
        print_json(outputs);
    } else {
        for (int i = 0; i < outputs.count; i++) {
            const char *after_header = strchr(outputs.items[i], '\n');
            fputs(i > 0 && after_header && strcmp(kind, "csv") == 0 ? after_header + 1 : outputs.items[i], stdout);
        }
    }
}
