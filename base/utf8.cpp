#include "base/utf8.h"

#include <boost/locale/encoding_utf.hpp>

namespace traind {

std::string valid_utf8(const std::string& bytes) { return boost::locale::conv::utf_to_utf<char>(bytes); }

}  // namespace traind
