#include "link/network.hpp"

#include "link/frame.hpp"

CAF_BEGIN_TYPE_ID_BLOCK(troupe, first_custom_type_id)
CAF_ADD_TYPE_ID(troupe, (troupe::actors::Frame))
CAF_END_TYPE_ID_BLOCK(troupe)

namespace troupe::actors {

SystemConfig::SystemConfig() {
  load<caf::io::middleman>();
  add_message_types<caf::id_block::troupe>();

  // Only streams compute, on threads of their own. CAF's default scheduler would poll, and so take
  // a fifth of a core from them and still answer late.
  const std::vector<std::pair<std::string, caf::config_value>> settings{
      {"scheduler.policy", caf::config_value(caf::atom("sharing"))},
      {"scheduler.max-threads", caf::config_value(2)},
      {"middleman.workers", caf::config_value(0)},
      {"logger.file-verbosity", caf::config_value(caf::atom("quiet"))},
      {"logger.console-verbosity", caf::config_value(caf::atom("quiet"))},
  };
  for (const auto& [name, value] : settings) {
    set(name, value);
    if (caf::get_if(&content, name) == nullptr) throw Error("CAF has no setting {}", name);
  }
}

}  // namespace troupe::actors
