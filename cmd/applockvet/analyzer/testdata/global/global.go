package global

import "gorm.io/gorm"

var DB *gorm.DB

func Get() *gorm.DB { return DB }
