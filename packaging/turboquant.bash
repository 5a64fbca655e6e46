# Completion for bash. A subcommand's flags come from its --help.
_turboquant() {
    local word=${COMP_WORDS[COMP_CWORD]} choices=
    local subcommands="eval size bench quantize convert doctor env host"
    case $COMP_CWORD:${COMP_WORDS[COMP_CWORD - 1]} in
    1:*) choices="$subcommands llama-server llama-cli llama-completion llama-perplexity llama-bench ggml-rpc-server --help --version" ;;
    *:-ct[kv] | *:-ct[kv]d | *:--cache-type-*) choices="turbo2 turbo2.5 turbo3 turbo3.5 turbo4 q8_0 f16" ;;
    *:--format) choices="sh powershell systemd docker llama-swap json" ;;
    *:--backend) choices="cuda hip vulkan cpu" ;;
    *)
        if [[ $word == -* && " $subcommands " == *" ${COMP_WORDS[1]} "* ]]; then
            choices=$("$1" "${COMP_WORDS[1]}" --help | grep -o -- '--[a-z][a-z-]*' | sort -u)
        fi
        ;;
    esac
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}
complete -o default -F _turboquant turboquant
