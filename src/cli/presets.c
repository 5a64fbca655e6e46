#include "cli/presets.h"

#include "cli/files.h"
#include "cli/hosted.h"
#include "cli/plan.h"
#include "codec/numbers.h"

#include <string.h>

typedef struct {
    const char *header; // nullptr for the lines before the first
    list lines;         // all but those of managed options
    options given;
    options asked; // with what it inherits
    options plan;
} section;

// What llama.cpp does when an option is not given, for a stock section to override the variables that we set.
static const char *const stock_defaults[MANAGED_OPTIONS] = {[OPTION_LAYERS] = "auto",
                                                            [OPTION_FLASH] = "auto",
                                                            [OPTION_FIT] = "on",
                                                            [OPTION_SPLIT_MODE] = "layer",
                                                            [OPTION_TENSOR_SPLIT] = "0"};

static bool is_shared(const section *part) {
    return part->header && strcmp(trimmed(part->header + 1, strcspn(part->header + 1, "]")), "*") == 0;
}

static section *read_sections(const char *path, int *count) {
    const list lines = read_lines(path);
    section *sections = allocate((size_t)lines.count + 2, sizeof *sections);
    *count = 1;
    for (int i = 0; i < lines.count; i++) {
        const char *line = lines.items[i];
        section *part = &sections[*count - 1];
        const size_t key_length = strcspn(line, "=;#");
        const char *value = line + key_length + 1;
        if (line[0] == '[') {
            sections[(*count)++].header = line;
            continue;
        }
        const char *key = trimmed(line, key_length);
        const option which = line[key_length] == '='
                                 ? set_from_preset(&part->given, key, trimmed(value, strcspn(value, ";#")))
                                 : NO_OPTION;
        if (which == OPTION_MODEL || which == OPTION_DRAFT_MODEL) {
            push(&part->lines, format("%s = %s", key, hosted_path(part->given.values[which])));
        } else if (which >= MANAGED_OPTIONS) {
            push(&part->lines, line);
        }
    }
    return sections;
}

static bool has_options(const section *part) {
    bool found = false;
    for (int i = 0; i < part->lines.count; i++) {
        const char *line = part->lines.items[i];
        const size_t key_length = strcspn(line, "=;#");
        found |= line[key_length] == '=' && strcmp(trimmed(line, key_length), "version") != 0;
    }
    for (option which = 0; which < MANAGED_OPTIONS; which++) {
        found |= part->given.values[which] != nullptr;
    }
    return found;
}

const char *translate_presets(const char *path, options environment, options flags, list *pairs, int *slots) {
    int count = 0;
    section *sections = read_sections(path, &count);
    const section *shared = nullptr;
    for (int i = 0; i < count; i++) {
        shared = is_shared(&sections[i]) ? &sections[i] : shared;
    }
    if (!shared) {
        sections[count].header = "[*]"; // it serves the models that have no section
        shared = &sections[count++];
    }
    // Options before the first header would make a model named "default".
    const int first = has_options(&sections[0]) ? 0 : 1;
    for (section *part = sections + first; part < sections + count; part++) {
        part->asked = overlay(overlay(overlay(environment, shared->given), part->given), flags);
        part->plan = plan_options(&part->asked, pairs);
        const int own_slots = parse_sequences(part->asked.values[OPTION_SLOTS]);
        *slots = TQ_MAX(*slots, own_slots > 0 ? own_slots : TQ_USUAL_SEQUENCES);
    }
    list copy = {};
    for (int i = 0; i < count; i++) {
        options plan = sections[i].plan;
        PUSH(&copy, sections[i].header ? sections[i].header : "", join(sections[i].lines, "\n"));
        if (i < first) {
            continue;
        }
        if (pairs->count > 0) {
            keep_off_our_devices(&sections[i].asked, &plan);
        }
        for (option which = 0; which < OPTION_PRESETS; which++) {
            const char *value = plan.values[which] ? plan.values[which] : stock_defaults[which];
            if (value) {
                push(&copy, format("%s = %s", option_flag(which) + strspn(option_flag(which), "-"), value));
            }
        }
    }
    const char *text = format("%s\n", join(copy, "\n"));
    const char *translated = cache_path(format("presets/%016llx.ini", (unsigned long long)hash_of(text)));
    make_folders(folder_of(translated));
    write_file(translated, text, strlen(text), true);
    return translated;
}
