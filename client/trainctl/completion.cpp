#include "client/trainctl/completion.h"

#include <algorithm>
#include <cctype>
#include <sstream>

#include "client/trainctl/commands.h"
#include "client/trainctl/terminal.h"
#include "proto/job_state.h"

namespace traind::trainctl {
namespace {

using Words = std::vector<std::string>;

// Bash's own words are split at ":" and "=", which an address has.
constexpr const char* kBash = R"script(_trainctl() {
  local line=${COMP_LINE:0:COMP_POINT} words
  read -ra words <<<"$line"
  [[ $line == *' ' ]] && words+=('')
  mapfile -t COMPREPLY < <("${words[0]/#\~/$HOME}" __complete "${words[@]:1}" 2>/dev/null)
  [[ ${COMPREPLY[0]-} == *[=.] ]] && compopt -o nospace 2>/dev/null
  return 0
}
complete -o default -F _trainctl trainctl
)script";

constexpr const char* kZsh = R"script(#compdef trainctl
_trainctl() {
  local -a choices=(${(f)"$(${~words[1]} __complete "${(@)words[2,CURRENT]}" 2>/dev/null)"})
  if ((! $#choices)); then _files; elif [[ $choices[1] == *[=.] ]]; then compadd -S '' -a choices; else compadd -a choices; fi
}
if [[ $funcstack[1] == _trainctl ]]; then _trainctl; else compdef _trainctl trainctl; fi
)script";

constexpr const char* kFish = R"script(function __trainctl_complete
    set -l words (commandline -opc)
    set -l last (commandline -ct)
    set -l choices (command $words[1] __complete $words[2..] "$last" 2>/dev/null)
    string join \n -- $choices
    set -q choices[1]; or __fish_complete_path "$last"
end
complete -c trainctl -f -a '(__trainctl_complete)'
)script";

Words job_ids(const Location& location) {
  Connection connection(location, Purpose::kQuery);
  Words ids;
  connection.for_each_page(v1::ListJobsRequest(), [&](const v1::ListJobsResponse& page) {
    for (const v1::Job& job : page.jobs()) ids.push_back(printable(job.id()));
  });
  return ids;
}

// The message whose fields follow this field's name. Null for a field that takes a value, as loss.class_weights does.
const google::protobuf::Descriptor* group_of(const google::protobuf::FieldDescriptor& field) {
  const google::protobuf::Descriptor* message = field.message_type();
  return message && message->file() == field.file() ? message : nullptr;
}

// The fields of the message that `typed` has reached, such as "optimizer.lr=" and "data.augment.".
Words job_fields(const std::string& typed) {
  const std::string parents = typed.substr(0, typed.rfind('.') + 1);
  const google::protobuf::Descriptor* message = v1::JobSpec::descriptor();
  std::istringstream keys(parents);
  for (std::string key; message && std::getline(keys, key, '.');) {
    const auto* field = message->FindFieldByName(key);
    if (field || std::isdigit(static_cast<unsigned char>(key[0])) == 0) {
      message = field && !field->is_map() ? group_of(*field) : nullptr;
    }
  }
  Words fields;
  for (int i = 0; message && i < message->field_count(); ++i) {
    fields.push_back(parents + message->field(i)->name() + (group_of(*message->field(i)) ? "." : "="));
  }
  return fields;
}

Words values_of(const std::string& kind, const std::string& typed, const Location& location) {
  if (kind == "ID") return job_ids(location);
  if (kind.starts_with("FIELD=VALUE")) return job_fields(typed);
  Words values;
  if (kind == "STATE") {
    for (int state = v1::JOB_STATE_QUEUED; state <= v1::JobState_MAX; ++state) {
      values.push_back(state_name(static_cast<v1::JobState>(state)));
    }
  }
  std::istringstream choices(kind);
  for (std::string choice; std::getline(choices, choice, '|');) {
    if (std::islower(static_cast<unsigned char>(choice[0])) != 0) values.push_back(choice);
  }
  return values;
}

Words choices_after(const Grammar& grammar, std::span<const std::string> words, const std::string& typed) {
  const Syntax* syntax = &grammar.at("");
  Location location;
  size_t arguments = 0;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto option = syntax->options.find(words[i]);
    if (option != syntax->options.end() && !option->second.empty()) {
      if (++i == words.size()) return values_of(option->second, typed, location);
      if (option->first == "--address") location.address = words[i];
      if (option->first == "--state-dir") location.state_directory = words[i];
      if (option->first == "--tls-ca") location.issuers_file = words[i];
    } else if (words[i].starts_with('-')) {
      location.uses_tls = location.uses_tls || words[i] == "--tls";
    } else if (syntax == &grammar.at("") && grammar.contains(words[i])) {
      syntax = &grammar.at(words[i]);
    } else {
      ++arguments;
    }
  }
  Words choices;
  if (typed.starts_with('-')) {
    for (const auto& [name, value] : syntax->options) choices.push_back(name);
  } else if (syntax == &grammar.at("")) {
    for (const auto& [name, command] : grammar) choices.push_back(name);
  } else if (arguments < syntax->arguments.size() || syntax->repeats) {
    choices = values_of(syntax->arguments[std::min(arguments, syntax->arguments.size() - 1)], typed, location);
  }
  return choices;
}

}  // namespace

void print_completions(const Grammar& grammar, std::span<const std::string> words) {
  if (words.empty()) return;
  for (const std::string& choice : choices_after(grammar, words.first(words.size() - 1), words.back())) {
    if (!choice.empty() && choice.starts_with(words.back())) print_result(choice + '\n');
  }
}

ExitStatus completion(const Arguments& arguments) {
  print_result(arguments.shell == "bash" ? kBash : arguments.shell == "zsh" ? kZsh : kFish);
  return kDone;
}

}  // namespace traind::trainctl
