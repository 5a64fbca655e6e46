#include "cli/plot.h"

#include "cli/files.h"

#include <math.h>
#include <string.h>

enum { WIDTH = 720, HEIGHT = 420, LEFT = 80, RIGHT = 520, TOP = 50, BOTTOM = 360 };

// Okabe and Ito's colours, which colour-blind readers can tell apart.
static const char *const colours[] = {"#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"};

typedef struct {
    double x_low, x_high, x_step;
    double y_low, y_high; // powers of ten
} axes;

void plot_add(plot *figure, plot_point point) {
    figure->points = reallocate(figure->points, (size_t)figure->count + 1, sizeof point);
    figure->points[figure->count] = point;
    figure->count += point.y > 0 && isfinite(point.y);
}

static axes fit_axes(const plot *figure) {
    axes fitted = {INFINITY, -INFINITY, 1, INFINITY, -INFINITY};
    for (const plot_point *point = figure->points; point < figure->points + figure->count; point++) {
        fitted = (axes){fmin(fitted.x_low, point->x), fmax(fitted.x_high, point->x), 1,
                        fmin(fitted.y_low, floor(log10(point->y))), fmax(fitted.y_high, floor(log10(point->y)) + 1)};
    }
    if (figure->count == 0) {
        return (axes){0, 1, 1, 0, 1};
    }
    fitted.x_step = exp2(ceil(log2(fmax(fitted.x_high - fitted.x_low, fmax(fitted.x_high / 2, 1)) / 8)));
    fitted.x_low = floor(fitted.x_low / fitted.x_step) * fitted.x_step;
    fitted.x_high = fmax(ceil(fitted.x_high / fitted.x_step) * fitted.x_step, fitted.x_low + fitted.x_step);
    return fitted;
}

static double x_of(axes range, double x) {
    return LEFT + (RIGHT - LEFT) * (x - range.x_low) / (range.x_high - range.x_low);
}

static double y_of(axes range, double y) {
    return BOTTOM - (BOTTOM - TOP) * (log10(y) - range.y_low) / (range.y_high - range.y_low);
}

static void add_text(list *svg, double x, double y, const char *attributes, const char *text) {
    list escaped = {};
    for (; *text; text++) {
        push(&escaped, format(strchr("<>&", *text) ? "&#%d;" : "%c", *text));
    }
    push(svg, format("<text x=\"%.1f\" y=\"%.1f\" %s>%s</text>", x, y, attributes, join(escaped, "")));
}

static void add_line(list *svg, double x1, double y1, double x2, double y2, const char *colour) {
    push(svg, format("<path d=\"M%.1f %.1fL%.1f %.1f\" stroke=\"%s\"/>", x1, y1, x2, y2, colour));
}

static void add_axes(list *svg, const plot *figure, axes range) {
    for (int power = (int)range.y_low; power <= (int)range.y_high; power++) {
        const double y = y_of(range, pow(10, power));
        add_line(svg, LEFT, y, RIGHT, y, "#ddd");
        add_text(svg, LEFT - 8, y + 4, "text-anchor=\"end\"", format("%g", pow(10, power)));
    }
    for (int tick = 0; range.x_low + tick * range.x_step <= range.x_high; tick++) {
        const double x = range.x_low + tick * range.x_step;
        add_line(svg, x_of(range, x), TOP, x_of(range, x), BOTTOM, "#ddd");
        add_text(svg, x_of(range, x), BOTTOM + 18, "text-anchor=\"middle\"", format("%g", x));
    }
    add_text(svg, LEFT, TOP - 22, "font-size=\"15\"", figure->title);
    add_text(svg, (LEFT + RIGHT) / 2.0, BOTTOM + 42, "text-anchor=\"middle\"", figure->x_label);
    add_text(svg, -(TOP + BOTTOM) / 2.0, 20, "text-anchor=\"middle\" transform=\"rotate(-90)\"", figure->y_label);
}

void plot_write(const plot *figure, const char *path) {
    const axes range = fit_axes(figure);
    list svg = {};
    list series = {};
    push(&svg, format("<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" font-family=\"sans-serif\" "
                      "font-size=\"12\">\n<rect width=\"100%%\" height=\"100%%\" fill=\"white\"/>",
                      WIDTH, HEIGHT));
    add_axes(&svg, figure, range);
    for (int i = 0; i < figure->count; i++) {
        const plot_point *point = &figure->points[i];
        const bool is_new = index_of(series, point->series) < 0;
        PUSH(&series, is_new ? point->series : nullptr);
        const char *colour = colours[(size_t)index_of(series, point->series) % (sizeof colours / sizeof *colours)];
        const double x = x_of(range, point->x);
        const double y = y_of(range, point->y);
        int before = i - 1;
        while (before >= 0 && strcmp(figure->points[before].series, point->series) != 0) {
            before--;
        }
        if (is_new) {
            add_text(&svg, RIGHT + 16, TOP + 18 * series.count, format("fill=\"%s\"", colour), point->series);
        } else {
            add_line(&svg, x_of(range, figure->points[before].x), y_of(range, figure->points[before].y), x, y, colour);
        }
        push(&svg, format("<circle cx=\"%.1f\" cy=\"%.1f\" r=\"4\" fill=\"%s\"/>", x, y, colour));
        if (point->label) {
            add_text(&svg, x + 7, y - 7, format("fill=\"%s\"", colour), point->label);
        }
    }
    const char *text = format("%s\n</svg>\n", join(svg, "\n"));
    write_file(path, text, strlen(text), false);
}
