// Line plots as SVG files, with a logarithmic y axis.
#pragma once

typedef struct {
    const char *series; // the points of one series are joined in their order
    const char *label;  // or nullptr
    double x;
    double y;
} plot_point;

typedef struct {
    const char *title;
    const char *x_label;
    const char *y_label;
    plot_point *points;
    int count;
} plot;

void plot_add(plot *figure, plot_point point);
void plot_write(const plot *figure, const char *path);
