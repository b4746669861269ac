// The objects that exist once per process. They are never destroyed: tensors are still being freed while static
// destructors run.
#pragma once

#include "core/label_ids.h"
#include "core/labels.h"
#include "core/ledger.h"

namespace inductor_mem {

inline Ledger& ledger() {
  static auto* const instance = new Ledger;
  return *instance;
}

inline LabelIds& label_ids() {
  static auto* const instance = new LabelIds;
  return *instance;
}

inline LabelTexts& label_texts() {
  static auto* const instance = new LabelTexts;
  return *instance;
}

}  // namespace inductor_mem
